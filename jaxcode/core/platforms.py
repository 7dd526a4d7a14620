"""Selects code paths by the platform that a program is compiled for.

An eager call knows its platform, and traces one path. Inside a caller's trace the platform is
unknown until lowering, so both paths are traced and `lax.platform_dependent` selects one.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

# Part of `jit`'s cache key, so that a trace for one platform is never reused for another.
_IS_ACCELERATED = jax.make_user_context(default_value=None)

with jax.ensure_compile_time_eval():
    _EAGER_TRACE_STATE = get_opaque_trace_state()

ACCELERATOR_ENTRIES = 2**27
"""The entry count of one temporary array on an accelerator: 512 MiB in float32."""

# Timing candidate kernels takes most of a GPU's compile time, and makes rounding vary between
# processes. JAX accepts options only for an outermost `jit`, so they apply to eager calls alone.
COMPILER_OPTIONS = {"gpu": {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}}


def is_accelerated() -> bool:
    """Whether the code being traced is for a GPU or a TPU; outside `specialise`, the default."""
    accelerated = _IS_ACCELERATED.value
    return get_default_platform() != "cpu" if accelerated is None else accelerated


def specialise[T](function: Callable[..., T], *arrays: Any, platform: str | None = None) -> T:
    """`function(*arrays)`, traced for `platform`; by default, for the one that it is lowered for.

    The results must have the same shapes and dtypes on every platform.
    """

    def trace(accelerated: bool, *arrays: Any) -> T:
        with _IS_ACCELERATED(accelerated):
            return function(*arrays)

    if platform is None and _IS_ACCELERATED.value is not None:
        return function(*arrays)
    platform = platform or get_eager_platform(jax.tree.leaves(arrays))
    if platform is not None:
        return trace(platform != "cpu", *arrays)
    cpu_branch = functools.partial(trace, False)
    accelerator_branch = functools.partial(trace, True)
    return jax.lax.platform_dependent(*arrays, cpu=cpu_branch, default=accelerator_branch)


def get_eager_platform(leaves: Any) -> str | None:
    """The platform that a compiled call on `leaves` would run on now, or None inside a trace."""
    if get_opaque_trace_state() != _EAGER_TRACE_STATE:
        return None
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and leaf.committed:
            return next(iter(leaf.devices())).platform
    return get_default_platform()


def get_default_platform() -> str:
    """The platform of JAX's default device."""
    device = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def jit_by_platform[T](
    function: Callable[..., T], static_argnums: tuple[int, ...] = ()
) -> Callable[..., T]:
    """`jax.jit` of `function(platform, leaves, ...)`. The result supplies `platform` itself."""

    @functools.cache
    def get_jitted(platform: str | None) -> Callable[..., T]:
        bound = functools.partial(function, platform)
        options = COMPILER_OPTIONS.get(platform or "")
        return jax.jit(bound, static_argnums=static_argnums, compiler_options=options)

    return lambda leaves, *static: get_jitted(get_eager_platform(leaves))(leaves, *static)
