"""Flows, buffers, lifetimes and addresses: what one tile of a band does on a target."""
