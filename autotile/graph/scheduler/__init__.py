"""Chooses a graph's order, addresses, spills, pipes and cores. This is the only package that uses Numba."""
