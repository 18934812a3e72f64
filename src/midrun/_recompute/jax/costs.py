"""Estimates of a region's memory and work under each policy, from traces alone."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.extend

from midrun._recompute.jax import planned

# JAX 0.8 has it only in `jax.core`, where later versions deprecate it.
jaxprs_in_params = getattr(jax.extend.core, "jaxprs_in_params", None) or jax.core.jaxprs_in_params
_THRESHOLDS = 4  # the most choices between keeping everything and nothing


class Option(NamedTuple):
    """Both numbers are for one run of the region."""

    choice: planned.Choice
    held: int  # the bytes that it keeps for backward, apart from its inputs
    flops: int  # extra


def equations(jaxpr: Any, times: int = 1) -> Iterator[tuple[Any, int]]:
    """Each equation at any depth, and how often it runs. Of a conditional's branches, the last counts."""
    for equation in jaxpr.eqns:
        yield equation, times
        inner = list(jaxprs_in_params(equation.params))
        for each in inner[-1:] if equation.primitive.name == "cond" else inner:
            yield from equations(each, times * (equation.params["length"] if equation.primitive.name == "scan" else 1))


def flops(jaxpr: Any) -> int:
    """Two for each term of a product, and one for each element of any other result."""
    return sum(
        times * max(1, 2 * _terms(equation)) * math.prod(getattr(result.aval, "shape", ()))
        for equation, times in equations(jaxpr)
        if not any(jaxprs_in_params(equation.params))
        for result in equation.outvars
    )


def _terms(equation: Any) -> int:
    return planned.terms(equation.primitive.name, [each.aval for each in equation.invars], equation.params)


def options(program: Any) -> list[Option]:
    """From keeping everything to keeping nothing, each with less memory than the one before."""
    sizes = sorted({_terms(equation) for equation, _ in equations(program.jaxpr)} - {0})
    thresholds = sizes[:: -(-len(sizes) // _THRESHOLDS) or 1]
    choices: list[planned.Choice] = [planned.KEEP, *thresholds, planned.WHOLE]
    tried = [_try(program, choice) for choice in choices]
    found = [
        Option(choice, held - tried[-1][0], max(0, work - tried[0][1]))
        for choice, (held, work) in zip(choices, tried, strict=True)
    ]
    kept = found[:1]
    for option in found[1:]:
        kept += [option] * (option.held < kept[-1].held)
    return kept


def _try(program: Any, choice: planned.Choice) -> tuple[int, int]:
    """The bytes of the residuals, and the FLOPs of forward and backward."""
    inputs = {at: each for at, each in enumerate(program.consts) if _is_float(each)}

    def region(inputs: dict[int, Any]) -> list[Any]:
        consts = [inputs.get(at, each) for at, each in enumerate(program.consts)]
        return list(filter(_is_float, jax.core.eval_jaxpr(program.jaxpr, consts)))

    def both(inputs: dict[int, Any]) -> Any:
        function = region if choice == planned.KEEP else jax.checkpoint(region, policy=planned.policy_of(choice))
        results, backward = jax.vjp(function, inputs)
        return jax.tree.leaves(backward), backward(results)

    traced, (residuals, _) = jax.make_jaxpr(both, return_shape=True)(inputs)
    return sum(each.size * each.dtype.itemsize for each in residuals), flops(traced.jaxpr)


def _is_float(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.numpy.inexact))
