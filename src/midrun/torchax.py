"""State dicts for torchax, of the weights that the forward pass really uses."""

from midrun._integrations.torchax.state_dict import JittableModule, cpu_state_dict, load_state_dict

__all__ = ["JittableModule", "cpu_state_dict", "load_state_dict"]
