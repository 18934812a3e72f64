"""Between a live state and a saved tree: naming its leaves, matching them, and filling them."""
