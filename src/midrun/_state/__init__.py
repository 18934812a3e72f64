"""Between live objects and a saved tree: naming the leaves of a state, matching them, and filling them."""
