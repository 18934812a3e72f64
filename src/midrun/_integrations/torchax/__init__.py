"""What `midrun.torchax` offers: state dicts of the weights that the forward pass really uses."""
