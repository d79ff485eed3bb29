"""Time and memory on generated graphs with millions of triples."""
