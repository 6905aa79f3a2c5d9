"""The tile program as a module of Triton kernels for Ascend, and a trial of it. See docs/internals/triton.md."""
