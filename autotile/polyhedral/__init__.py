"""Dependences, scheduling into bands, and the footprints of tiles."""
