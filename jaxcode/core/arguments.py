"""Checks on settings: counts, numbers, names, keys and optimisers."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode.core.checks import is_real
from jaxcode.core.trees import is_traced


def count(value: Any, name: str, minimum: int = 1) -> int:
    """A whole number that sets a size."""
    try:
        whole = operator.index(value)
    except TypeError:
        whole = None
    if whole is None or isinstance(value, bool) or not minimum <= whole < 2**31:
        raise ValueError(f"{name} must be a whole number from {minimum} to 2**31, not {value!r}.")
    return whole


def optional_count(value: Any, name: str) -> int | None:
    """A `count`, or None to leave it to the data."""
    return None if value is None else count(value, name)


def groups(n_components: int, group_size: Any) -> int:
    """A group size that divides the code."""
    size = count(group_size, "group_size")
    if n_components % size:
        raise ValueError(f"group_size must divide the {n_components} components, not be {size}.")
    return size


def number(value: Any, name: str, *, positive: bool = False) -> Any:
    """A finite number, at least zero or, with `positive`, above it. A traced one passes as is."""
    if np.ndim(value) != 0 or not is_real(getattr(value, "dtype", np.dtype(type(value)))):
        raise ValueError(f"{name} must be one real number, not {value!r}.")
    if is_traced(value):
        return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float)
    value = float(value)
    if not math.isfinite(value) or value < 0 or (positive and value == 0):
        bound = "above zero" if positive else "at least zero"
        raise ValueError(f"{name} must be finite and {bound}, not {value}.")
    return value


def setting(value: Any, name: str, *, positive: bool = False) -> Float[Array, ""]:
    """A `number` to keep in a pytree: as an array, so that a new value never recompiles."""
    return jnp.asarray(number(value, name, positive=positive))


def choice(value: Any, name: str, options: tuple[str, ...]) -> str:
    """One of a few names."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def key(value: Any) -> PRNGKeyArray:
    """One typed key, from a typed or a raw one."""
    dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if shape == () and dtype == jax.random.key_dtype():
            return value
        if shape == ():  # states hold raw key data, which is read back as the default kind
            return jax.random.key(jax.random.bits(value, dtype=np.uint32))
    elif dtype == np.uint32 and shape == (2,):
        return jax.random.wrap_key_data(value)
    raise ValueError(f"key must be one JAX key, such as key=jax.random.key(0), not {value!r}.")


def optimizer(value: Any) -> optax.GradientTransformation | None:
    """An optax optimiser, or None for the method's own."""
    if value is not None and not isinstance(value, optax.GradientTransformation):
        raise ValueError(f"optimizer must be like optax.adam(0.01), not {value!r}.")
    return value
