"""The tile program as C, Triton, JSON and text."""
