"""Weights and gradients that no module and optimizer of the state account for."""

import pytest
import torch
from exactness import assert_resumes, start, torch_run
from torch import nn


@pytest.mark.parametrize("make", [lambda: torch.ones(8, requires_grad=True), lambda: nn.Parameter(torch.ones(8))])
def test_a_weight_that_only_the_optimizer_has(path, make):
    def build():
        model, alpha = nn.Linear(8, 8), make()
        opt = torch.optim.Adam([*model.parameters(), alpha], 0.01)
        return torch_run(model, opt, loss=lambda x: (model(x) * alpha).square().mean())

    assert_resumes(path, build)


def by_hand(width=8):
    model = nn.Linear(width, width)

    def train(state, step):
        model(torch.randn(width)).square().mean().backward()
        if step % 2 == 0:
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
            model.zero_grad()
        return model.bias.detach().clone()

    return {"model": model}, train


def test_gradients_that_accumulate_with_no_optimizer(tmp_path):
    assert_resumes(tmp_path / "a", by_hand)
    with pytest.warns(UserWarning, match=r"model/\*.grad +are gradients") as caught:
        start(tmp_path / "b", lambda: by_hand(4100), 3)
    assert len(caught) == 1
    assert list(start(tmp_path / "c", lambda: by_hand(4100), 1, scratch="model/*.grad")) == [1]
