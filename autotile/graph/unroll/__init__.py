"""Unrolls a tile program into a tile graph."""
