"""One reader per input format. Each produces a Kernel."""
