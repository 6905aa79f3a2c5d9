"""Chooses the block constants of a Triton kernel that stays as it is."""
