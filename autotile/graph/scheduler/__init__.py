"""Chooses a graph's order, addresses, spills, pipes and cores. Only this uses Numba."""
