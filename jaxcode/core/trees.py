"""Small tools for pytrees, and for compiling functions of them."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxcode.core import devices, platforms
from jaxcode.core.lazy import is_lazy

_DYNAMIC = (jax.Array, np.ndarray, np.generic, float)


class Module(eqx.Module):
    """An equinox module whose methods bind in one microsecond, not thirty. They stay pytrees."""

    def __hash__(self) -> int:
        # `jax.jit(model.encode)` may hash the model, and its arrays have no hash.
        return id(self)

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            found = object.__getattribute__(self, name)
            if type(found) is not MethodType or found.__self__ is not self or name[:2] == "__":
                return found
            bound = jax.tree_util.Partial(found.__func__, self)
            bound.__doc__ = found.__doc__
            return bound


def compiled[**P, T](function: Callable[P, T], rows: int | None = None) -> Callable[P, T]:
    """`jax.jit` that traces arrays and floats, and takes every other leaf as static.

    Unlike `equinox.filter_jit`, a new float never recompiles, and a call costs microseconds.
    It takes arrays on any mesh. If results have a row each, `rows` numbers the argument with those.
    """

    def flat(platform: str | None, dynamic: list[Any], static: tuple, structure: Any) -> T:
        def arguments(dynamic: list[Any]) -> Any:
            leaves = [s if d is None else d for d, s in zip(dynamic, static, strict=True)]
            return jax.tree.unflatten(structure, leaves)

        def run(dynamic: list[Any]) -> T:
            args, kwargs = arguments(dynamic)
            return function(*args, **kwargs)  # pyright: ignore[reportCallIssue]

        like = None if rows is None else jax.tree.leaves(arguments(dynamic)[0][rows])[0]
        specialised = functools.partial(platforms.specialise, run, platform=platform)
        return devices.with_automatic_axes(specialised, dynamic, like)

    flat.__name__ = function.__name__  # what profiles and compile logs show
    jitted = platforms.jit_by_platform(flat, static_argnums=(1, 2))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten((args, kwargs))
        dynamic = [leaf if isinstance(leaf, _DYNAMIC) else None for leaf in leaves]
        static = tuple(leaf if d is None else None for leaf, d in zip(leaves, dynamic, strict=True))
        return jitted(dynamic, static, structure)

    return call


def compiled_rows[**P, T](rows: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`compiled`, for a function with results for each row of the argument with this number."""
    return lambda function: compiled(function, rows)


def is_traced(tree: Any) -> bool:
    """Whether any leaf's value is hidden by a JAX transformation."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def is_hidden(tree: Any) -> bool:
    """Whether the host cannot read some leaf: it is traced, lazy, or partly in other processes."""
    return any(
        isinstance(leaf, Tracer) or is_lazy(leaf) or devices.is_remote(leaf)
        for leaf in jax.tree.leaves(tree, is_lazy)
    )


def is_eager(tree: Any) -> bool:
    """Whether a compiled call on this tree would run at once."""
    # Inside `jit` even a call on constants is traced, which only a new array reveals.
    return not is_traced((tree, jax.device_put(np.float32(0))))


def is_float(leaf: Any) -> bool:
    """Whether a leaf is a real floating-point number or array."""
    return isinstance(leaf, _DYNAMIC) and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def cast[T](tree: T, dtype: DTypeLike) -> T:
    """The tree with every float leaf as an array of `dtype`."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_float(leaf) else leaf, tree)


def with_fields[T](module: T, **fields: Any) -> T:
    """`dataclasses.replace`, for a module whose constructor takes other arguments."""
    module = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(module, name, value)
    return module


def all_finite(tree: Any) -> Bool[Array, ""]:
    """Whether no float leaf holds NaN or infinity."""
    checks = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree) if is_float(leaf)]
    return functools.reduce(jnp.logical_and, checks, jnp.array(True))


def select[T](condition: Bool[Array, "*n"], chosen: T, other: T) -> T:
    """`jnp.where` over two trees, with the condition on the leading axes."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, a.ndim)), a, b)

    return jax.tree.map(choose, chosen, other)


def when[T](condition: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """Like `lax.cond`, but even under `vmap` it skips `compute()` if no member needs it."""
    return jax.lax.cond(
        _any_member(condition), lambda: select(condition, compute(), otherwise), lambda: otherwise
    )


@jax.custom_batching.custom_vmap
def _any_member(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """`condition`; under `vmap`, whether it holds for any member."""
    return condition


_any_member.def_vmap(lambda size, batched, condition: (_any_member(condition.any()), False))


def take[T](tree: T, index: Array | int) -> T:
    """The same rows of every leaf. An index past the end gives the last row."""

    def rows(leaf: Any) -> Array:
        if is_lazy(leaf):
            return leaf.take(jnp.clip(index, 0, len(leaf) - 1))
        return jnp.take(leaf, index, axis=0, mode="clip")

    return jax.tree.map(rows, tree, is_leaf=is_lazy)


def pick(array: Array, index: Array | tuple[Array, Array]) -> Array:
    """`array[index]`, without the cost of checks: each index must be in range and not negative."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put[T](tree: T, index: Array, rows: T) -> T:
    """The tree with `rows` written at `index`. An index past the end writes nothing."""
    return jax.tree.map(lambda leaf, new: leaf.at[index].set(new, mode="drop"), tree, rows)
