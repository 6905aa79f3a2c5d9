"""From a plan to one tile program: loops, strided transfers and tile operations on addressed buffers."""
