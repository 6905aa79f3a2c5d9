"""The allocator: addresses for buffers whose lifetimes are known. Plans, tile graphs and `pack` share it."""
