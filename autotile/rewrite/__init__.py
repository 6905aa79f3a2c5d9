"""Transformations of a kernel, each a function from Kernel to Kernel."""
