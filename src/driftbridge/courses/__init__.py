"""What a time course adds to its bridges: the shape of paths, growth, and choosing them."""
