"""Plans many points: kernels x sizes x targets x solvers. docs/sweeps.md is the manual."""
