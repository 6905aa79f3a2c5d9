"""Plans and kernels as people read them."""
