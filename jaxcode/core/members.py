"""Runs independent members of a fit, such as restarts or classes, in turn or batched."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs

from jaxcode.core import devices, platforms
from jaxcode.core.trees import take

# Bounds the largest intermediate array of a batch of members: 2 GiB in float32.
_BATCH_ENTRIES = 2**29


def map_members[T](function: Callable[[Any], T], members: Any) -> T:
    """`function` of each member along the leading axis.

    A CPU takes one at a time, so that none waits for the slowest. One member rarely fills an
    accelerator, which takes as many as the memory budget allows.
    """
    member_count = len(jax.tree.leaves(members)[0])
    if member_count == 1 or devices.n_holding(0) > 1 or not platforms.is_accelerated():
        return jax.lax.map(function, members)
    function = jax.jit(function)  # traced once, for its array sizes and for the loop
    max_batch_size = _get_max_batch_size(jax.make_jaxpr(function)(take(members, 0)).jaxpr)
    if max_batch_size <= 1:
        return jax.lax.map(function, members)
    batch_count = -(-member_count // max_batch_size)
    batch_size = -(-member_count // batch_count)
    # Copies of the last member fill the last batch, so that one shape serves all.
    padded = take(members, jnp.arange(batch_count * batch_size))
    results = jax.lax.map(function, padded, batch_size=batch_size)
    return jax.tree.map(lambda leaf: leaf[:member_count], results)


def _get_max_batch_size(jaxpr: Jaxpr) -> int:
    equations = list(_iterate_equations(jaxpr))
    # The host would read a file for every member in turn, also for those that have stopped.
    if any(equation.primitive.name == "pure_callback" for equation in equations):
        return 1
    variables = (variable for equation in equations for variable in equation.outvars)
    return _BATCH_ENTRIES // max(getattr(variable.aval, "size", 1) for variable in variables)


def _iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from _iterate_equations(inner)
