"""Tile graphs: their records, readers, scheduler, checker and writers, and the graph of a tile program."""
