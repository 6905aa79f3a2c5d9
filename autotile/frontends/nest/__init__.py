"""Reads loop nests in Python's syntax."""
