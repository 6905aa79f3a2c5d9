"""The tile program as C, JSON and text."""
