"""Reads the affine and linalg dialects of MLIR."""
