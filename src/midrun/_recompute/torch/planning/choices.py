"""A block's candidate choices, and what each would do to the time and memory of the measured step.

No choice is tried out, since that would need its memory. The measured step recomputed each block whole, so its backward
is that of the plain block. A choice only changes how long each saved value stays in memory, and that is worked out here
by following what `op_replay.py` would do.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from midrun._recompute.torch.planning import ops
from midrun._recompute.torch.planning.trace import Call, Op, Value

# The names of the operations that run again; or None for the whole block.
Choice = frozenset[str] | None

_MAX_CHOICES = 24
_OVERHEAD_BYTES = 40 << 10  # the table of `from_bits`, scalars and digests


class Cost(NamedTuple):
    seconds: float
    flops: int
    moved: int


def unreplayable(calls: list[Call]) -> set[str]:
    return {op.name for call in calls for op in call.ops if not op.replayable}


def candidates(calls: list[Call]) -> list[Choice]:
    """From keeping everything to recomputing the whole block. Each also drops the value that is cheapest per byte."""
    call, barred = calls[0], unreplayable(calls)
    policies: list[set[Op]] = [set()]
    gains = _gains(call)
    while True:
        held, moves = _held(call, policies[-1]), list[tuple[float, int, set[Op]]]()
        for value in held:
            if gains[value] and (more := _ancestors(value, held, policies[-1], barred)):
                gone = {output for op in more for output in op.outputs}
                new = (
                    {each for op in more for each in op.inputs if each.producer not in policies[-1]}
                    - held.keys()
                    - gone
                )
                gain = sum(gains[each] for each in gone & held.keys()) - sum(gains[each] for each in new)
                if (gain := gain - sum(map(_mask_bytes, more))) > 0:
                    moves.append((sum(_replay_cost(op).seconds for op in more) / gain, len(moves), more))
        if not moves:
            break
        policies.append(policies[-1] | min(moves)[2])
    picked = sorted(set(np.linspace(0, len(policies) - 1, _MAX_CHOICES).round().astype(int)))
    return [*(frozenset(op.name for op in policies[at]) for at in picked), None]


def _gains(call: Call) -> dict[Value, int]:
    """What dropping a value frees: nothing, if something else holds it until backward."""
    backward = call.timeline.time(call.recompute[0][0] if call.recompute else None)
    values = [each for op in call.ops for each in op.inputs + op.outputs] + _saved_values(call)
    return {value: _size(call, value) * (_costs_from(call, value) < backward) for value in values}


def _saved_values(call: Call) -> list[Value]:
    return [value for saved in call.saved for value in saved.latest]


def _held(call: Call, replayed: set[Op]) -> dict[Value, None]:
    """The values that stay in memory if these operations are replayed. A dict, for its fixed order."""
    needed = _saved_values(call) + [each for op in call.ops if op in replayed for each in op.inputs]
    return dict.fromkeys(value for value in needed if value.producer not in replayed)


def _ancestors(value: Value, held: dict[Value, None], replayed: set[Op], barred: set[str]) -> set[Op]:
    """The operations that must run to make a value from those that are held."""

    def can_run(op: Op | None) -> bool:
        while op and op.name not in barred and op.kind.writes and op.inputs:
            op = op.inputs[0].producer  # an in-place operation needs its target to be made again too
        return op is not None and op.name not in barred

    found, todo = set[Op](), [value]
    while todo:
        if (op := todo.pop().producer) and op not in found and op not in replayed and can_run(op):
            found.add(op)
            todo += [each for at, each in enumerate(op.inputs) if each not in held or (op.kind.writes and not at)]
    return found


def _replayed(call: Call, names: frozenset[str]) -> set[Op]:
    found = set[Op]()
    for op in call.ops:
        if (
            op.name in names
            and op.replayable
            and not (op.kind.writes and op.inputs and op.inputs[0].producer not in found)
        ):
            found.add(op)
    return found


def _mask_bytes(op: Op) -> int:
    return op.elements // 8 * (op.kind.name == ops.MASK)


def _replay_cost(op: Op) -> Cost:
    if op.kind.name == ops.MASK:  # a dropout mask is stored as bits and unpacked, not drawn again
        return Cost(op.seconds * 1.5, 0, op.moved)
    times = 2 if op.kind.writes and len(op.inputs[0].readers) > 1 else 1  # on a copy
    return Cost(op.seconds * times, op.flops, op.moved * times)


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(Cost(0, 0, 0), *costs, strict=True)))


def cost(call: Call, choice: Choice) -> Cost:
    if choice is None:
        last = max((saved.packed for saved in call.saved), default=0)
        done = [Cost(op.seconds + op.drawing, op.flops, op.moved) for op in call.ops if op.start < last]
        return total([*done, Cost(ops.MODE_SECONDS * (20 + len(call.ops)), 0, 0)])
    replayed = _replayed(call, choice)
    overhead = Cost(ops.MODE_SECONDS * len(call.ops) * bool(choice), 0, 0)
    return total([*(_replay_cost(op) for op in call.ops if op in replayed), overhead])


def describe(choice: Choice) -> str:
    if choice is None:
        return "whole block"
    kinds = {name.partition("#")[0] for name in choice}
    if kinds & ops.PRODUCTS:
        return "some products too"
    return "attention scores too" if kinds & ops.SCORES else "cheap ops" if choice else "keep"


def _size(call: Call, value: Value) -> int:
    made = call.timeline.allocation(value.address, value.seen)
    return made.size if made else value.size


def _costs_from(call: Call, value: Value) -> int:
    """When the measured step freed or overwrote it. Holding it costs memory from then on."""
    if value.overwritten is not None:
        return call.timeline.time(value.overwritten)
    made = call.timeline.allocation(value.address, value.seen)
    return made.end if made else call.timeline.time(None)


def spans(call: Call) -> list[tuple[int, int]]:
    """The start and end of its forward, and of its backward."""
    time = call.timeline.time
    found = [(time(call.start), time(call.end))]
    if call.recompute:
        found.append((time(call.recompute[0][0]), max(time(saved.released) for saved in call.saved)))
    return found


def difference(call: Call, choice: Choice) -> NDArray[np.int64]:
    """How much more memory than the measured step this choice would use, at each time."""
    time, level = call.timeline.time, call.timeline.level
    changes = np.zeros(len(level) + 1, np.int64)
    if choice is None:
        return changes[:-1]
    for start, end, size in (*_measurement_spans(call), *_held_spans(call, _replayed(call, choice))):
        if start < end:
            changes[start] += size
            changes[end] -= size
    result = changes[:-1].cumsum()
    for start, end in (map(time, marks) for marks in call.recompute):
        result[start:end] -= level[start:end] - level[start]
    return result


def _measurement_spans(call: Call) -> Iterator[tuple[int, int, int]]:
    """Spans of memory that only the measured step had: its copies of weights, and its second set of saved values."""
    time, level = call.timeline.time, call.timeline.level
    yield time(call.entered), time(call.left), int(level[time(call.start)] - level[time(call.entered)])
    if len(call.recompute) != 1:
        # With no backward, or several, the second set cannot be told apart; so nothing is taken off.
        return
    (start, end), last = map(time, call.recompute[0]), dict[Value, int]()
    for saved in call.saved:
        for value in saved.latest:
            made = call.timeline.allocation(value.address, value.seen)
            if made and made.start > time(call.entered) and time(saved.released) > end:
                last[value] = max(last.get(value, 0), time(saved.released))
    yield from ((end, released, -_size(call, value)) for value, released in last.items())
    # What was saved and has no storage to follow stays in any case.
    yield time(call.start), end, max(0, int(level[end] - level[start]) - sum(_size(call, value) for value in last))


def _held_spans(call: Call, replayed: set[Op]) -> Iterator[tuple[int, int, int]]:
    """Yield the start, end and size of each piece of memory that replaying these operations would hold."""
    time, level = call.timeline.time, call.timeline.level
    end = max((time(saved.released) for saved in call.saved), default=0)
    users = Counter(_saved_values(call) + [each for op in replayed for each in op.inputs])
    since = {value: _costs_from(call, value) for value in users if value.producer not in replayed}
    events = [(time(saved.released), True, value) for saved in call.saved for value in saved.latest]
    events += [(time(each.unpacked), False, value) for each in call.saved if each.unpacked for value in each.latest]
    waiting = set(replayed)
    yield time(call.start), end, (_OVERHEAD_BYTES + 512 * len(replayed)) * bool(replayed)
    for op in replayed:
        yield time(op.end), time(op.end) + 1, 9 * _mask_bytes(op)
        yield time(op.end), end, sum(each.size for each in op.inputs if each.size <= ops.SMALL)

    for now, is_release, value in sorted(events, key=lambda event: event[0]):
        if is_release:
            users[value] -= 1
            if not users[value] and value in since:
                yield since.pop(value), now, _size(call, value)
            continue
        # A replay takes no time on the measured timeline. Its peak is counted now, and what it leaves from now + 1.
        needed, todo, grown, most = set[Op](), [value], 0, 0
        while todo:
            if (producer := todo.pop().producer) in waiting and producer and producer not in needed:
                needed.add(producer)
                todo += producer.inputs
        for op in sorted(needed, key=lambda op: op.start):
            working = int(level[time(op.start) : time(op.end) + 1].max() - level[time(op.start)])
            most = max(
                most, grown + working + 4 * _mask_bytes(op) + (_size(call, op.outputs[0]) if op.kind.writes else 0)
            )
            yield time(op.end), now + 1, _mask_bytes(op)
            for output in op.outputs:
                if users[output]:
                    since[output], grown = now + 1, grown + _size(call, output)
            for each in op.inputs:
                users[each] -= 1
                if not users[each]:
                    start = since.pop(each)
                    yield start, now + 1, _size(call, each)
                    grown -= _size(call, each) * (start <= now + 1)
        waiting -= needed
        yield now, now + 1, most
    yield from ((start, end, _size(call, value)) for value, start in since.items())
    yield from ((time(op.end), end, _mask_bytes(op)) for op in waiting)
