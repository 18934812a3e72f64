"""A block's choices, and what each would do to the memory of the step that was measured.

None is tried, since that would need its memory. The measured step recomputed each block whole, so its backward is
that of the plain block. What differs is how long each saved value is there, and that is worked out as `tape` does it.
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

_RUNGS = 24
_TRIFLES = 40 << 10  # the table of `from_bits`, scalars and digests


class Cost(NamedTuple):
    seconds: float
    flops: int
    moved: int


def barred_in(calls: list[Call]) -> set[str]:
    return {op.name for call in calls for op in call.ops if not op.replayable}


def ladder(calls: list[Call]) -> list[Choice]:
    """From keeping all to the whole block. Each rung also drops the value that is cheapest for its size."""
    call, barred = calls[0], barred_in(calls)
    rungs: list[set[Op]] = [set()]
    gains = _gains(call)
    while True:
        held, moves = _held(call, rungs[-1]), list[tuple[float, int, set[Op]]]()
        for value in held:
            if gains[value] and (more := _ancestors(value, held, rungs[-1], barred)):
                gone = {output for op in more for output in op.outputs}
                new = {each for op in more for each in op.inputs if each.maker not in rungs[-1]} - held.keys() - gone
                gain = sum(gains[each] for each in gone & held.keys()) - sum(gains[each] for each in new)
                if (gain := gain - sum(map(_bits, more))) > 0:
                    moves.append((sum(_replay_cost(op).seconds for op in more) / gain, len(moves), more))
        if not moves:
            break
        rungs.append(rungs[-1] | min(moves)[2])
    picked = sorted(set(np.linspace(0, len(rungs) - 1, _RUNGS).round().astype(int)))
    return [*(frozenset(op.name for op in rungs[at]) for at in picked), None]


def _gains(call: Call) -> dict[Value, int]:
    """What dropping a value frees: nothing, if something else holds it until backward."""
    backward = call.timeline.time(call.recompute[0][0] if call.recompute else None)
    values = [each for op in call.ops for each in op.inputs + op.outputs] + _saved_values(call)
    return {value: _size(call, value) * (_free_from(call, value) < backward) for value in values}


def _saved_values(call: Call) -> list[Value]:
    return [value for saved in call.saved for value in saved.latest]


def _held(call: Call, replayed: set[Op]) -> dict[Value, None]:
    """In a fixed order."""
    needed = _saved_values(call) + [each for op in call.ops if op in replayed for each in op.inputs]
    return dict.fromkeys(value for value in needed if value.maker not in replayed)


def _ancestors(value: Value, held: dict[Value, None], replayed: set[Op], barred: set[str]) -> set[Op]:
    """What must run to make it from what is held."""

    def can_run(op: Op | None) -> bool:
        while op and op.name not in barred and op.kind.writes and op.inputs:
            op = op.inputs[0].maker  # one in place needs its target made too
        return op is not None and op.name not in barred

    found, todo = set[Op](), [value]
    while todo:
        if (op := todo.pop().maker) and op not in found and op not in replayed and can_run(op):
            found.add(op)
            todo += [each for at, each in enumerate(op.inputs) if each not in held or (op.kind.writes and not at)]
    return found


def _replayed(call: Call, names: frozenset[str]) -> set[Op]:
    found = set[Op]()
    for op in call.ops:
        if (
            op.name in names
            and op.replayable
            and not (op.kind.writes and op.inputs and op.inputs[0].maker not in found)
        ):
            found.add(op)
    return found


def _bits(op: Op) -> int:
    return op.elements // 8 * (op.kind.name == ops.MASK)


def _replay_cost(op: Op) -> Cost:
    if op.kind.name == ops.MASK:  # packed and unpacked, not drawn
        return Cost(op.seconds * 1.5, 0, op.moved)
    times = 2 if op.kind.writes and len(op.inputs[0].readers) > 1 else 1  # on a copy
    return Cost(op.seconds * times, op.flops, op.moved * times)


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(Cost(0, 0, 0), *costs, strict=True)))


def cost(call: Call, choice: Choice) -> Cost:
    if choice is None:
        last = max((saved.packed for saved in call.saved), default=0)
        done = [Cost(op.seconds + op.drawing, op.flops, op.moved) for op in call.ops if op.start < last]
        return total([*done, Cost(ops.WATCHING * (20 + len(call.ops)), 0, 0)])
    replayed = _replayed(call, choice)
    watching = Cost(ops.WATCHING * len(call.ops) * bool(choice), 0, 0)
    return total([*(_replay_cost(op) for op in call.ops if op in replayed), watching])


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


def _free_from(call: Call, value: Value) -> int:
    """When holding it begins to cost memory."""
    if value.overwritten is not None:
        return call.timeline.time(value.overwritten)
    made = call.timeline.allocation(value.address, value.seen)
    return made.end if made else call.timeline.time(None)


def spans(call: Call) -> list[tuple[int, int]]:
    """Its forward and its backward."""
    time = call.timeline.time
    found = [(time(call.start), time(call.end))]
    if call.recompute:
        found.append((time(call.recompute[0][0]), max(time(saved.released) for saved in call.saved)))
    return found


def difference(call: Call, choice: Choice) -> NDArray[np.int64]:
    """From the measured memory, at each time."""
    time, level = call.timeline.time, call.timeline.level
    changes = np.zeros(len(level) + 1, np.int64)
    if choice is None:
        return changes[:-1]
    for start, end, size in (*_not_recomputed(call), *_holding(call, _replayed(call, choice))):
        if start < end:
            changes[start] += size
            changes[end] -= size
    result = changes[:-1].cumsum()
    for start, end in (map(time, marks) for marks in call.recompute):
        result[start:end] -= level[start:end] - level[start]
    return result


def _not_recomputed(call: Call) -> Iterator[tuple[int, int, int]]:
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


def _holding(call: Call, replayed: set[Op]) -> Iterator[tuple[int, int, int]]:
    time, level = call.timeline.time, call.timeline.level
    end = max((time(saved.released) for saved in call.saved), default=0)
    users = Counter(_saved_values(call) + [each for op in replayed for each in op.inputs])
    since = {value: _free_from(call, value) for value in users if value.maker not in replayed}
    events = [(time(saved.released), True, value) for saved in call.saved for value in saved.latest]
    events += [(time(each.unpacked), False, value) for each in call.saved if each.unpacked for value in each.latest]
    waiting = set(replayed)
    yield time(call.start), end, (_TRIFLES + 512 * len(replayed)) * bool(replayed)
    for op in replayed:
        yield time(op.end), time(op.end) + 1, 9 * _bits(op)
        yield time(op.end), end, sum(each.size for each in op.inputs if each.size <= ops.SMALL)

    for now, is_release, value in sorted(events, key=lambda event: event[0]):
        if is_release:
            users[value] -= 1
            if not users[value] and value in since:
                yield since.pop(value), now, _size(call, value)
            continue
        # All of a replay falls on one time: first the most that it needs, then what it leaves.
        needed, todo, grown, most = set[Op](), [value], 0, 0
        while todo:
            if (maker := todo.pop().maker) in waiting and maker and maker not in needed:
                needed.add(maker)
                todo += maker.inputs
        for op in sorted(needed, key=lambda op: op.start):
            working = int(level[time(op.start) : time(op.end) + 1].max() - level[time(op.start)])
            most = max(most, grown + working + 4 * _bits(op) + (_size(call, op.outputs[0]) if op.kind.writes else 0))
            yield time(op.end), now + 1, _bits(op)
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
    yield from ((time(op.end), end, _bits(op)) for op in waiting)
