"""A run: numbered steps in one folder, and the `Checkpointer` that writes them."""
