"""Rows that lie on several devices.

Programs are written for the whole data and run on automatic mesh axes, where the compiler would
always find a right answer. `on_each` keeps the work on rows where the rows are.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxcode.core import host

_OWN_AXES: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("axes", default=())


def mesh_of(tree: Any) -> AbstractMesh | None:
    """The mesh that a program on `tree` runs on, unless the caller's `shard_map` has split it."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return None if mesh is None or mesh.manual_axes else mesh


def with_automatic_axes[T](function: Callable[[Any], T], arrays: Any, rows: Any = None) -> T:
    """Trace `function(arrays)`. Its results are sharded as the `rows` are, or else replicated."""
    mesh = mesh_of(arrays)
    if mesh is None:
        return function(arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            return function(arrays)
        spec = () if rows is None else jax.typeof(rows).sharding.spec[:1]
        spec = PartitionSpec(*(axis for axis in spec if axis is not None))
        automatic: Any = jax.sharding.auto_axes(function, out_sharding=spec)
        return automatic(arrays)


def n_holding(n_rows: int) -> int:
    """Inside a compiled function, how many devices share this many rows."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size if mesh.are_all_axes_auto and n_rows % max(mesh.size, 1) == 0 else 1


def on_each[T, S](function: Callable[..., tuple[T, S]], *arrays: Any) -> tuple[T, S]:
    """`function` of each device's own rows. It returns results for those, and shared results.

    JAX fails to broadcast some arrays that a function closes over; bind those with `Partial`.
    """
    axes = jax.sharding.get_abstract_mesh().axis_names
    bound, rest = eqx.partition(function, eqx.is_array)

    def local(own: Any, bound: Any) -> tuple[T, S]:
        token = _OWN_AXES.set(axes)
        try:
            return eqx.combine(bound, rest)(*own)
        finally:
            _OWN_AXES.reset(token)

    specs = PartitionSpec(axes), PartitionSpec()
    return jax.shard_map(local, in_specs=specs, out_specs=specs, check_vma=False)(arrays, bound)


def alone[T](function: Callable[..., T], *shared: Any) -> T:
    """`function(*shared)` on every device by itself: for small work, which sharing would slow."""
    if n_holding(0) == 1:
        return function(*shared)
    bound, rest = eqx.partition(shared, eqx.is_array)
    local = jax.shard_map(
        lambda bound: function(*eqx.combine(bound, rest)),
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return local(bound)


def total[T](tree: T, reduce: Callable[..., Any] = jax.lax.psum) -> T:
    """Inside `on_each`, the sum over all devices."""
    axes = _OWN_AXES.get()
    return reduce(tree, axes) if axes else tree


def place() -> Array:
    """Inside `on_each`, the number of this device."""
    return jax.lax.axis_index(_OWN_AXES.get())


def is_spread(tree: Any) -> bool:
    """Whether a program on `tree` runs on more than one device."""
    mesh = mesh_of(tree)
    return mesh is not None and mesh.size > 1


def is_remote(leaf: Any) -> bool:
    """Whether other processes hold part of an array."""
    if not isinstance(leaf, jax.Array) or isinstance(leaf, Tracer):
        return False
    return not (leaf.is_fully_addressable or leaf.is_fully_replicated)


@contextlib.contextmanager
def beside[T, S](X: Any, rows: T, shared: S) -> Iterator[tuple[T, S]]:
    """A context for eager calls, with the `rows` laid out as `X` is, on one automatic axis."""
    sharding = getattr(X, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.size == 1:
        yield host.placed(rows), shared
        return
    # In this order, each device already holds the rows that it gets.
    blocks = sharding.devices_indices_map(X.shape)
    order = sorted(blocks, key=lambda device: blocks[device][0].start or 0)
    mesh = Mesh(np.array(order), ("rows",), axis_types=(AxisType.Auto,))
    layout = NamedSharding(mesh, PartitionSpec("rows" if len(X) % mesh.size == 0 else None))
    rows, shared = jax.device_put(rows, layout), jax.tree.map(_to_host, shared)
    with jax.set_mesh(mesh):
        yield rows, shared


def _to_host(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    if not jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return np.asarray(leaf)
    with jax.set_mesh(None):
        bits: Any = np.asarray(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))


def released[T](tree: T) -> T:
    """Replicated results as plain arrays, which go with data on any device."""
    return jax.tree.map(jax.device_put, jax.device_get(tree))
