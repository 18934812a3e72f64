"""From a model and a step to a plan's contents: measure, list the choices, solve, and agree with the other ranks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn

from midrun._introspect.torch_modules import plain_names
from midrun._recompute.plan_text import too_small
from midrun._recompute.reachable import Reachable
from midrun._recompute.torch import compat
from midrun._recompute.torch.planning import choices, loss_choices
from midrun._recompute.torch.planning.choices import Choice
from midrun._recompute.torch.planning.measure import Measurement, measure
from midrun._recompute.torch.planning.solve import Problem, solve


def plan(model: nn.Module, step: Callable[[], Any], budget: int) -> dict[str, Any]:
    modules = Reachable(model, step).modules
    _refuse_unmeasurable(model, modules)
    ranks, measured = _Ranks(modules), measure(model, step)
    budget, candidates = min(ranks.gather(budget)), _candidates(measured, ranks)
    has_loss = any(ranks.gather(bool(measured.losses)))
    own = _problem(measured, candidates, has_loss)
    # Solve for rank 0's step. While another rank is over budget, add that rank's phases and solve again.
    known = ranks.broadcast(own, 0)
    while max(peaks := ranks.gather(own.peak(picks := solve(known, budget)))) > max(budget, known.peak(picks)):
        known = known.together_with(ranks.broadcast(own, int(np.argmax(peaks))))
    if max(peaks) > budget:
        raise ValueError(_too_small(budget, max(peaks), measured))
    rows = [_row(measured, name, candidates[name][pick]) for name, pick in zip(candidates, picks, strict=False)]
    shapes = ranks.gather({name: [call.shapes for call in calls] for name, calls in measured.calls.items()})
    for row in rows:
        row["shapes"] = list({str(each): each for rank in shapes for each in rank.get(row["name"], ())}.values())
    if has_loss:
        logits = [each for rank in ranks.gather([call.shapes for call in measured.losses]) for each in rank]
        rows.append(_loss_row(measured, loss_choices.CHOICES[picks[-1]]) | {"shapes": logits})
    forward = sum(op.seconds + op.drawing for calls in measured.calls.values() for call in calls for op in call.ops)
    forward += sum(call.cost(loss_choices.REMAKE).seconds for call in measured.losses)
    for row in rows:
        row["time"] /= 3 * forward  # a backward costs about two forwards
    plain = max(ranks.gather(own.peak([0] * len(picks))))
    contents = {"budget": budget, "peak": max(peaks), "plain": plain, "blocks": rows}
    return dict(ranks.broadcast(contents | {"modules": len(dict(plain_names(model)))}, 0))


def _candidates(measured: Measurement, ranks: "_Ranks") -> dict[str, list[Choice]]:
    """The choices of each block that any rank ran.

    They come from the first rank that ran it, without the operations that some rank cannot replay.
    """
    unreplayable = ranks.gather({name: choices.unreplayable(calls) for name, calls in measured.calls.items()})
    candidates: dict[str, list[Choice]] = {}
    for rank, ran in enumerate(unreplayable):
        if new := [name for name in ran if name not in candidates]:
            candidates |= ranks.broadcast(
                {name: choices.candidates(measured.calls[name]) for name in new if rank == ranks.rank}, rank
            )
    return {
        name: [choice and choice.difference(*(ran.get(name, ()) for ran in unreplayable)) for choice in options]
        for name, options in candidates.items()
    }


def _refuse_unmeasurable(model: nn.Module, modules: list[Any]) -> None:
    if any(getattr(each, "static_graph", False) and not compat.has_rebuilt_buckets(each) for each in modules):
        raise ValueError("DDP with static_graph=True learns from its first steps. Run three before planning.")
    if len(devices := {each.device for each in model.parameters() if not each.is_cpu}) > 1:
        raise ValueError(f"A budget is for one device, and the model is on {len(devices)}. Use recompute_modules.")
    for name, module in model.named_modules():
        if compat.is_compiled(module):
            raise ValueError(f"{name or 'The model'} is compiled, and a plan is for eager code. Use recompute_modules.")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy modules with no weights yet. Call it once before planning.")
    if kinds := {each.device.type for each in model.parameters()} & {"meta", "xla", "jax"}:
        raise ValueError(f"Planning measures eager torch, and the model is on {min(kinds)}. Use recompute_modules.")


def _problem(measured: Measurement, candidates: dict[str, list[Choice]], has_loss: bool) -> Problem:
    """Time is cut into phases. Each is the forward or backward of a block or of the loss, or lies outside those."""
    # For each: its calls, its choices, and what has the `spans`, `difference` and `cost` of a call.
    parts: list[tuple[Any, Any, Any]] = [
        (measured.calls.get(name, []), each, choices) for name, each in candidates.items()
    ]
    parts += [(measured.losses, loss_choices.CHOICES, loss_choices.LossCall)] * has_loss
    level = measured.timeline.level
    owners = np.full(len(level), -1)
    for number, (calls, _, kind) in enumerate(parts):
        for start, end in (span for call in calls for span in kind.spans(call)):
            within = owners[start:end]
            within[(within < 0) | (kind is choices)] = number  # the loss leaves the blocks their own
    starts = np.flatnonzero(np.diff(owners, prepend=-2))
    usage, costs = [], []
    for number, (calls, options, kind) in enumerate(parts):
        own = level * (owners == number)
        levels = (own + sum(kind.difference(call, choice) for call in calls) for choice in options)
        usage.append(np.stack([np.maximum.reduceat(over_time, starts) for over_time in levels]))
        costs.append(np.array([sum(kind.cost(call, choice).seconds for call in calls) for choice in options], float))
    return Problem(np.maximum.reduceat(level * (owners < 0), starts), usage, costs)


def _row(measured: Measurement, name: str, choice: Choice) -> dict[str, Any]:
    calls, time = measured.calls.get(name, []), measured.timeline.time
    cost = choices.total(choices.cost(call, choice) for call in calls)
    held = [choices.difference(call, choice)[time(call.recompute[0][0])] for call in calls if call.recompute]
    return {
        "name": name,
        "choice": choices.describe(choice),
        "ops": None if choice is None else sorted(choice),
        "held": int(sum(held)),
        "flops": cost.flops,
        "moved": cost.moved,
        "time": cost.seconds,
    }


def _loss_row(measured: Measurement, choice: str) -> dict[str, Any]:
    cost = choices.total(call.cost(choice) for call in measured.losses)
    held = sum(int(call.difference(choice)[call.spans()[-1][0] - 1]) for call in measured.losses)
    numbers = {"held": held, "flops": cost.flops, "moved": cost.moved, "time": cost.seconds}
    return {"name": measured.head, "choice": choice, "is_loss": True, **numbers}


def _too_small(budget: int, least: int, measured: Measurement) -> str:
    peak = measured.timeline.level.max()
    holders = ", ".join(
        f"{size / peak:.0%} from {name}" for name, size in measured.timeline.peak_owners() if size > peak / 20
    )
    advice = (
        "The loss is in chunks already, but the logits and any copy of them stay whole. Use"
        if measured.losses
        else "If that is mostly the loss, compute it with midrun.torch.cross_entropy. Otherwise use"
    )
    return (
        f"{too_small(budget, least)} Recomputing every block whole takes {peak / 2**20:,.1f} MiB: "
        f"{holders.replace('_RowTermsBackward', 'the logits')}. {advice} a smaller batch."
    )


class _Ranks:
    """The ranks that train the model together, or this process alone."""

    def __init__(self, modules: list[Any]) -> None:
        groups: list[Any] = [
            each.process_group for each in modules if isinstance(each, nn.parallel.DistributedDataParallel)
        ]
        weights = (weight for each in modules if isinstance(each, nn.Module) for weight in each.parameters(False))
        meshes = [each.device_mesh for each in weights if hasattr(each, "device_mesh")]
        if groups and meshes:  # DDP over tensor parallelism
            groups = [dist.group.WORLD]
        elif meshes:
            mesh = max(meshes, key=lambda mesh: mesh.size())
            groups = [dist.group.WORLD if mesh.size() == dist.get_world_size() else compat.group_of_whole(mesh)]
        self._group = groups[0] if groups else None
        self.rank = self._group.rank() if self._group else 0

    def gather(self, value: Any) -> list[Any]:
        if self._group is None:
            return [value]
        values = [None] * self._group.size()
        dist.all_gather_object(values, value, self._group)
        return values

    def broadcast(self, value: Any, source: int) -> Any:
        values = [value]
        if self._group is not None:
            dist.broadcast_object_list(values, group=self._group, group_src=source)
        return values[0]
