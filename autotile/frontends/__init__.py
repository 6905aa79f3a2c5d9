"""One reader per format, each ending in the same Kernel."""
