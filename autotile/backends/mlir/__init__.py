"""Writes a plan of linalg operations as a script for MLIR's transform dialect."""
