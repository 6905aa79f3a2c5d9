"""Tiles for AKG to build: its loops for a composite file, its allocator, and plans within both. See docs/akg.md."""
