"""One reader for each format of tile graph."""
