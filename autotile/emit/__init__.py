"""Plans in other forms than JSON: for AKG, and for people."""
