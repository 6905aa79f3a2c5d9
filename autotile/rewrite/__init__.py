"""Transformations of a kernel, and the small kernels that go with a split reduction."""
