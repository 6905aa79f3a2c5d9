"""The cost model, the space of tilings, and the searches over it."""
