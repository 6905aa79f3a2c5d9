"""Tiling functions: for sizes that are known only at launch, an answer that fits and is near the optimum."""
