"""From a model and a step to a plan's contents: measure, list the choices, solve, and agree with the other ranks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn

from midrun._introspect.kinds import is_a
from midrun._introspect.private import private
from midrun._recompute.torch.planning import choices
from midrun._recompute.torch.planning.choices import Choice
from midrun._recompute.torch.planning.measure import Measurement, measure
from midrun._recompute.torch.planning.solve import Problem, solve
from midrun._recompute.torch.reachable import Reach


def plan(model: nn.Module, step: Callable[[], Any], budget: int) -> dict[str, Any]:
    private("torch", "torch._C._autograd", "_top_saved_tensors_default_hooks")  # new in 2.8
    modules = Reach(model, step).modules
    _refuse_unmeasurable(model, modules)
    ranks, measured = _Ranks(modules), measure(model, step)
    budget, ladders = min(ranks.gather(budget)), _ladders(measured, ranks)
    own = _problem(measured, ladders)
    # The phases of the rank that fares worst are added, until none fares worse than those that are known.
    known = ranks.share(own, 0)
    while max(peaks := ranks.gather(own.peak(picks := solve(known, budget)))) > max(budget, known.peak(picks)):
        known = known.together_with(ranks.share(own, int(np.argmax(peaks))))
    if max(peaks) > budget:
        raise ValueError(_too_small(budget, max(peaks), measured))
    rows = [_row(measured, name, ladders[name][pick]) for name, pick in zip(ladders, picks, strict=True)]
    forward = sum(op.seconds + op.drawing for calls in measured.calls.values() for call in calls for op in call.ops)
    for row in rows:
        row["time"] /= 3 * forward  # a backward costs about two forwards
    contents = {"budget": budget, "peak": max(peaks), "plain": own.peak([0] * len(picks)), "blocks": rows}
    return dict(ranks.share(contents, 0))


def _ladders(measured: Measurement, ranks: "_Ranks") -> dict[str, list[Choice]]:
    """For each block that any rank ran, from the first that did, less what any cannot replay."""
    barred = ranks.gather({name: choices.barred_in(calls) for name, calls in measured.calls.items()})
    ladders: dict[str, list[Choice]] = {}
    for rank, ran in enumerate(barred):
        if new := [name for name in ran if name not in ladders]:
            ladders |= ranks.share(
                {name: choices.ladder(measured.calls[name]) for name in new if rank == ranks.own}, rank
            )
    return {
        name: [choice and choice.difference(*(ran.get(name, ()) for ran in barred)) for choice in ladder]
        for name, ladder in ladders.items()
    }


def _refuse_unmeasurable(model: nn.Module, modules: list[Any]) -> None:
    if any(getattr(each, "static_graph", False) and not each._has_rebuilt_buckets for each in modules):
        raise ValueError("DDP with static_graph=True learns from its first steps. Run three before planning.")
    if len(devices := {each.device for each in model.parameters() if not each.is_cpu}) > 1:
        raise ValueError(f"A budget is for one device, and the model is on {len(devices)}. Use recompute_modules.")
    for name, module in model.named_modules():
        if is_a(module, "torch._dynamo.eval_frame", "OptimizedModule") or module._compiled_call_impl is not None:
            raise ValueError(f"{name or 'The model'} is compiled, and a plan is for eager code. Use recompute_modules.")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy modules with no weights yet. Call it once before planning.")
    if kinds := {each.device.type for each in model.parameters()} & {"meta", "xla", "jax"}:
        raise ValueError(f"Planning measures eager torch, and the model is on {min(kinds)}. Use recompute_modules.")


def _problem(measured: Measurement, ladders: dict[str, list[Choice]]) -> Problem:
    """Time is cut into phases. A block owns those of its forward and backward, and answers for their peak."""
    level, calls = measured.timeline.level, [measured.calls.get(name, []) for name in ladders]
    owners = np.full(len(level), -1)
    for number, each in enumerate(calls):
        for start, end in (span for call in each for span in choices.spans(call)):
            owners[start:end] = number
    starts = np.flatnonzero(np.diff(owners, prepend=-2))
    usage, costs = [], []
    for number, (each, ladder) in enumerate(zip(calls, ladders.values(), strict=True)):
        own = level * (owners == number)
        levels = (own + sum(choices.difference(call, choice) for call in each) for choice in ladder)
        usage.append(np.stack([np.maximum.reduceat(over_time, starts) for over_time in levels]))
        costs.append(np.array([sum(choices.cost(call, choice).seconds for call in each) for choice in ladder], float))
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


def _too_small(budget: int, least: int, measured: Measurement) -> str:
    peak = measured.timeline.level.max()
    holders = ", ".join(
        f"{size / peak:.0%} from {name}" for name, size in measured.timeline.holders() if size > peak / 20
    )
    return (
        f"No plan fits in {budget / 2**20:,.1f} MiB. The smallest budget that can be met is {least} bytes "
        f"({least / 2**20:,.1f} MiB). Recomputing every block whole takes {peak / 2**20:,.1f} MiB: {holders}. "
        "If that is mostly the head and the loss, compute them in chunks; otherwise use a smaller batch."
    )


class _Ranks:
    """Those that train the model together, or this process alone."""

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
            groups = [dist.group.WORLD if mesh.size() == dist.get_world_size() else mesh._flatten().get_group()]
        self._group = groups[0] if groups else None
        self.own = self._group.rank() if self._group else 0

    def gather(self, value: Any) -> list[Any]:
        if self._group is None:
            return [value]
        values = [None] * self._group.size()
        dist.all_gather_object(values, value, self._group)
        return values

    def share(self, value: Any, source: int) -> Any:
        values = [value]
        if self._group is not None:
            dist.broadcast_object_list(values, group=self._group, group_src=source)
        return values[0]
