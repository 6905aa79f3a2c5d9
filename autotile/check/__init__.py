"""Checks a plan without the solver: by rules at full size, and by running it against the untiled kernel."""
