"""The planner, the structures that it tries, and the solvers that choose their tiles."""
