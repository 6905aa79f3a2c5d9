"""Chips as data: the schema of a target, and the reader of its TOML files."""
