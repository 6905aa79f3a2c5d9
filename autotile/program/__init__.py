"""A band on a target: its flows, buffers, steps, hoists and lifetimes."""
