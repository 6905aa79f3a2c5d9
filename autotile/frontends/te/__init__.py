"""Reads tensor expressions in TVM's spelling."""
