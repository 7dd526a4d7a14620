"""Works through rows in bounded memory, wherever they are: on devices, in a file, or sparse."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from jaxcode.core import devices, platforms
from jaxcode.core.lazy import is_lazy
from jaxcode.core.members import map_members
from jaxcode.core.sparse import Sparse

_CHUNK_ENTRIES = 2**20
_LAZY_ENTRIES = 2**21
# Enough to keep an accelerator busy. More would let a model far wider than its data fill memory.
_ACCELERATOR_ROWS = 2**18

ALL = 2**31
"""The `chunk` that gives each device all its rows at once."""


class Reduction(NamedTuple):
    """How the results of chunks, and of devices, become one."""

    pair: Callable[[Array, Array], Array]
    identity: float
    across_devices: Callable[..., Any]


SUM = Reduction(jnp.add, 0.0, jax.lax.psum)
GREATEST = Reduction(jnp.maximum, -jnp.inf, jax.lax.pmax)


def chunk_rows(on_cpu: int, row_entries: int) -> int:
    """How many rows to take at once, where each has temporaries of `row_entries`.

    A CPU is quickest on what fits its cache. An accelerator would idle between such small
    operations, so it gets as many rows as a bound on memory allows.
    """
    most = min(platforms.ACCELERATOR_ENTRIES // row_entries, _ACCELERATOR_ROWS)
    return max(on_cpu, most) if platforms.is_accelerated() else on_cpu


def usual_rows(row_entries: int) -> int:
    """`chunk_rows` for plain passes over the data."""
    return chunk_rows(max(256, _CHUNK_ENTRIES // row_entries), row_entries)


def map_rows[T](
    function: Callable[..., T], *arrays: Any, chunk: int | None = None, products: bool = False
) -> T:
    """`function(*arrays)` for a function that treats rows apart, a chunk of rows at a time."""
    without_sums = Partial(lambda function, _, *rows: (function(*rows), None), function)
    return sweep(without_sums, None, *arrays, chunk=chunk, products=products)[0]


def join_under_vmap[T](solve: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    """`solve(rows, shared)`, which treats rows apart, and under `vmap` gets all members' at once.

    A plain `vmap` would make every row wait for the slowest, and repeat the work that they share.
    """
    # Batching and derivative rules are traced later, outside the caller's `specialise`.
    joining = jax.custom_batching.custom_vmap(partial(platforms.specialise, solve))

    @joining.def_vmap
    def _(size: int, batched: list, rows: Any, shared: Any) -> tuple[T, Any]:
        def spread(leaf: Array, has_axis: bool) -> Array:
            return leaf if has_axis else jnp.broadcast_to(leaf, (size, *leaf.shape))

        rows = jax.tree.map(spread, rows, batched[0])
        n = jax.tree.leaves(rows)[0].shape[1]
        if not any(jax.tree.leaves(batched[1])):
            joined = joining(jax.tree.map(lambda a: a.reshape(size * n, -1), rows), shared)
            results = jax.tree.map(lambda a: a.reshape(size, n, *a.shape[1:]), joined)
        else:
            shared = jax.tree.map(spread, shared, batched[1])
            solve_all = partial(map_members, lambda member: solve(*member))
            results = platforms.specialise(solve_all, (rows, shared))
        return results, jax.tree.map(lambda _: True, results)

    return joining


def sweep[T, S](
    function: Callable[..., tuple[T, S]],
    shares: Any,
    *arrays: Any,
    chunk: int | None = None,
    combine: Reduction = SUM,
    stride: Array | int = 1,
    products: bool = False,
) -> tuple[T, S]:
    """`function(shares, *arrays)`, a chunk of rows at a time.

    The function returns a result for each row, and sums over rows weighted by `shares`; only those
    cross between devices. A `stride` skips all but one chunk in so many. With `products`, the
    function only shifts its rows and passes them to `matmul`, so it takes `Sparse` ones whole.
    """
    leaves = jax.tree.leaves(arrays, is_lazy)
    lazy, n = [leaf for leaf in leaves if is_lazy(leaf)], len(leaves[0])
    if products and any(isinstance(leaf, Sparse) for leaf in lazy):
        return function(shares, *arrays)
    width = max(1, *(leaf.size // max(n, 1) for leaf in leaves))
    chunk = chunk or usual_rows(width)
    if lazy:
        chunk = min(chunk, max(_LAZY_ENTRIES // lazy[0].read_width, 1))
    if lazy or devices.n_holding(n) == 1:
        return _in_chunks(function, shares, arrays, chunk, combine, stride)

    def own_rows(function: Any, shares: Any, arrays: Any) -> tuple[T, S]:
        results, sums = _in_chunks(function, shares, arrays, chunk, combine, stride)
        return results, devices.total(sums, combine.across_devices)

    return devices.on_each(Partial(own_rows, function), shares, arrays)


def _in_chunks[T, S](
    function: Callable[..., tuple[T, S]],
    shares: Any,
    arrays: Any,
    chunk: int,
    combine: Reduction,
    stride: Array | int,
) -> tuple[T, S]:
    n = len(jax.tree.leaves(arrays, is_lazy)[0])
    n_chunks = max(-(-n // chunk), 1)
    chunk = -(-n // n_chunks)

    def cut(start: Array | int) -> Any:
        def part(a: Any) -> Array:
            if is_lazy(a):
                return a.stretch(start, chunk)
            return a if n_chunks == 1 else jax.lax.dynamic_slice_in_dim(a, start, chunk)

        return jax.tree.map(part, (shares, *arrays), is_leaf=is_lazy)

    if n_chunks == 1:
        return function(*cut(0))

    @jax.jit  # traced once, for its shapes and for the loop
    def visit(index: Array | int) -> tuple[Array, T, S]:
        # A short last chunk slides back over rows already summed, so one shape serves all.
        start = jnp.minimum(index * chunk, n - chunk)
        part, *rows = cut(start)
        if part is not None:
            part = jnp.where(start + jnp.arange(chunk) >= index * chunk, part, 0)
        return start, *function(part, *rows)

    def add(index: Array, so_far: tuple[T, S]) -> tuple[T, S]:
        start, results, sums = visit(stride * index)
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, so_far[0], results), jax.tree.map(combine.pair, so_far[1], sums)

    _, results, sums = jax.eval_shape(visit, 0)
    results = jax.tree.map(lambda s: jnp.zeros((n, *s.shape[1:]), s.dtype), results)
    sums = jax.tree.map(lambda s: jnp.full(s.shape, combine.identity, s.dtype), sums)
    return jax.lax.fori_loop(0, (n_chunks + stride - 1) // stride, add, (results, sums))
