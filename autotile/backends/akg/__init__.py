"""Tiles for AKG to build: its loops for a composite file, its allocator, and plans within both.

docs/guides/akg.md describes them.
"""
