"""Triton on Ascend: what its compiler builds, as rules for the planner, and configurations for its autotuner."""
