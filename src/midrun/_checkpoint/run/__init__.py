"""A run: numbered steps in one folder, the one process that may write them, and which of them are kept."""
