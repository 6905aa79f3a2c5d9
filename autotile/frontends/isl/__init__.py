"""Reads a kernel from the sets, maps and schedule trees that isl prints."""
