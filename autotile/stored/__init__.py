"""Opens stored and edited plans."""
