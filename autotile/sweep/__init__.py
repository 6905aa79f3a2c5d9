"""Plans many points: kernels x sizes x targets x solvers. docs/guides/sweeps.md is the manual."""
