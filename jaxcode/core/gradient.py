"""One step of any optax optimiser, including those that search along a line."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jaxtyping import Array


def start_optimizer(optimizer: optax.GradientTransformation, params: Any) -> optax.OptState:
    """The optimiser's first state, with firm types, so that a step does not change them."""
    with jax.numpy_dtype_promotion("standard"):  # optax mixes its counters with floats
        return optax.tree.cast_like(state := optimizer.init(params), state)


def descend(
    optimizer: optax.GradientTransformation,
    state: optax.OptState,
    params: Any,
    cost: Callable[[Any], Array],
    rate: Array | None,
    known: tuple[Array, Any] | None = None,
) -> tuple[Any, optax.OptState, Array]:
    """The moved parameters, the new state, and the cost before the move.

    `rate` shortens the step. `known` is the cost and its gradient, if the caller has them.
    """
    value, gradient = jax.value_and_grad(cost)(params) if known is None else known
    with jax.numpy_dtype_promotion("standard"):
        change, moved = optax.with_extra_args_support(optimizer).update(
            gradient, state, params, value=value, grad=gradient, value_fn=cost
        )
        change = change if rate is None else optax.tree.scale(rate, change)
        new = optax.apply_updates(params, change)
        return new, optax.tree.cast_like(moved, state), value
