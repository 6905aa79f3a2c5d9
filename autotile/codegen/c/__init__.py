"""The tile program as a kernel in C99, and a trial of that kernel. docs/guides/emit-c.md describes it."""
