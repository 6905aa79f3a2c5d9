"""Tile graphs: dependences, orders, addresses, spills, issue over pipes, and cores."""
