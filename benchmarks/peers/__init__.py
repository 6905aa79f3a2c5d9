"""autotile beside other mappers, on the same problems in one run. docs/figures.md gives the method."""
