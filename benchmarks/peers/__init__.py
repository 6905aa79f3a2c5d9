"""autotile beside other mappers, on the same problems in one run. docs/peers.md gives the method."""
