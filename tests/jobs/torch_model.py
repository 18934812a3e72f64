"""One model, with uneven and empty shards on any mesh, and its state as plain arrays."""

import torch
from torch import nn


def plain(seed):
    torch.manual_seed(seed)
    layers = nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 1)
    return nn.Sequential(*layers)


def state_of(model, rank):
    return {"model": model, "opt": torch.optim.AdamW(model.parameters()), "data": torch.Generator().manual_seed(rank)}


def train_step(state):
    x = torch.randn(4, 6, generator=state["data"])
    (state["model"](x) - x[:, :1]).square().mean().backward()
    state["opt"].step()
    state["opt"].zero_grad()


def whole(state):
    """By torch's own collectives."""
    model = getattr(state["model"], "module", state["model"])
    tensors = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        tensors |= {f"{name}/{slot}": value for slot, value in sorted(state["opt"].state[parameter].items())}
    return {name: getattr(value, "full_tensor", value.clone)().detach() for name, value in tensors.items()}


class Counting(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def stage(layers, seed=0):
    """These of eight layers, under their names in the whole model."""
    model = torch.nn.ModuleDict()
    for number in layers:
        torch.manual_seed(seed + number)
        model[f"layer{number}"] = Counting(4, 4)
    return {"model": model, "opt": torch.optim.Adam(model.parameters(), 0.1)}


def train_stage(state):
    """Each layer by itself, so that the result does not depend on the split."""
    for layer in state["model"].values():
        layer(torch.ones(4)).square().sum().backward()
    state["opt"].step(), state["opt"].zero_grad()
    return state["model"].state_dict()


def after(steps, layers):
    state = stage(layers)
    return [train_stage(state) for _ in range(steps)][-1]
