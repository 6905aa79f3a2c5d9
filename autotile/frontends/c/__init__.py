"""Reads loops in C."""
