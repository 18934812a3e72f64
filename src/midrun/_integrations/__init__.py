"""Code that drives, or plugs into, another library's training loop."""
