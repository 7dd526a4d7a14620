"""Spreads any number of rows over the devices of one process or of many."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import ArrayLike

from jaxcode.core import checks
from jaxcode.core.shards import Shards


def shard(
    X: Any,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    mesh: Mesh | None = None,
) -> Shards:
    """Spread the rows of `X` over devices, with weightless rows to make the shares equal.

    Args:
        X: the samples. Under `jax.distributed`, each process passes its own, of any number.
        mask: true where `X` is observed.
        weights: a count for each row.
        mesh: the devices to use, along all of its axes. By default, the current mesh, or all.
    """
    X, mask, weights, _ = jax.device_get(checks.data(X, mask, weights))
    mesh = jax.sharding.get_mesh() if mesh is None else mesh
    if mesh.empty:
        mesh = Mesh(np.array(jax.devices()), ("rows",), axis_types=(AxisType.Auto,))
    mine = np.array([*X.shape, mask is not None, weights is not None, X.dtype.itemsize], np.int32)
    with jax.set_mesh(None):
        everyone = np.asarray(multihost_utils.process_allgather(mine))
    if (everyone[:, 1:] != mine[None, 1:]).any():
        raise ValueError(
            "Every process must pass the same features and float type, and a mask or weights if "
            f"any does; their numbers of features are {everyone[:, 1].tolist()}."
        )
    counts, n_local = tuple(everyone[:, 0].tolist()), len(mesh.local_devices)
    size = n_local * -(-max(counts) // n_local)
    if weights is None and min(counts) < size:
        weights = np.ones(len(X), X.dtype)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def spread(rows: Any, mode: Any = "edge") -> Any:
        if rows is None:
            return None
        if len(rows) < size:
            rows = np.pad(rows, [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1), mode)
        return jax.make_array_from_process_local_data(sharding, rows)

    return Shards(spread(X), spread(mask), spread(weights, "constant"), counts)
