"""Reads AKG's composite descriptions of fused kernels."""
