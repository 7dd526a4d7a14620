"""Turns whatever a caller passes as `X` into `Data`, and leaves large data where it is."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcode.core import checks, sparse, stored, transfers
from jaxcode.core.batches import Data
from jaxcode.core.method import Method
from jaxcode.core.trees import is_eager

_BLOCK_ENTRIES = 2**22


@contextlib.contextmanager
def for_fit(
    method: Method, X: Any, mask: Any, weights: Any, on_disk: bool
) -> Iterator[tuple[Any, Data]]:
    """The caller's own numbers, and the checked data. `on_disk` marks a file to leave there."""
    with contextlib.ExitStack() as files:
        if sparse.is_scipy(X):
            if not method._takes_sparse:
                raise ValueError(
                    f"X is a sparse matrix, which {type(method).__name__} cannot take; pass "
                    "X.toarray(), or the codes of a PCA fit."
                )
            X, dtype = checks.sparse_rows(X, mask)
            method._check(Data(X), None, None)
            rows = sparse.pack(X, dtype, columns=True)
        elif on_disk and method._reads_files(X.shape):
            dtype, mask = _check_file(X, mask)
            method._check(Data(X, mask), None, None)
            rows = files.enter_context(stored.opened(X, dtype))
            mask = None if mask is None else files.enter_context(stored.opened(mask, bool))
        else:
            rows = X
        yield X, checks.data(rows, mask, weights)


def _check_file(X: Any, mask: Any) -> tuple[Any, Any]:
    """The float type for a file's rows, and the mask, once both have passed the checks."""
    dtype = checks.float_type(X.dtype, "X")
    mask = None if mask is None else np.asarray(checks.entry_mask(mask, X.shape))
    checks.values(X, "X", mask, dtype)
    checks.some_observed(mask)
    return dtype, mask


def rows_like(X: Any, mask: Any, like: Any, weights: Any = None) -> tuple[Any, Data, bool]:
    """`checks.samples` for a model that takes sparse rows too; `X` itself comes first."""
    rows = X
    if sparse.is_scipy(X):
        X, dtype = checks.sparse_rows(X, mask, like.dtype)
        rows = sparse.pack(X, dtype, columns=False)
    return X, *checks.samples(rows, mask, like, weights)


def needs_blocks(X: Any, model: Any) -> bool:
    """Whether a model should go through `X` with `in_blocks` or `mean_in_blocks`."""
    return stored.is_large(X) and is_eager(model)


def in_blocks(function: Callable[[Any, Any], Any], X: Any, mask: Any) -> Any:
    """`function(X, mask)`, which treats rows apart, for a file that may not fit in memory."""
    whole: Any = None
    for rows, *block in _blocks(X, mask):
        part = jax.device_get(function(*block))
        if whole is None:
            whole = jax.tree.map(lambda a: np.empty((len(X), *a.shape[1:]), a.dtype), part)
        for into, found in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
            into[rows] = found
    return jax.device_put(whole)


def mean_in_blocks(loss: Callable[..., Any], X: Any, mask: Any, weights: Any) -> Any:
    """A model's `loss`, for such a file."""
    if weights is not None:
        weights = checks.row_weights(weights, X, np.float32)
    losses, counts = [], []
    for rows, x, seen in _blocks(X, mask):
        own = None if weights is None else np.asarray(weights)[rows]
        if own is None or own.any():
            losses.append(np.asarray(loss(x, mask=seen, weights=own)))
            counts.append(len(x) if own is None else own.sum(dtype=float))
    return jnp.asarray(np.average(losses, weights=counts), losses[0].dtype)


def _blocks(X: Any, mask: Any) -> Iterator[tuple[slice, Any, Any]]:
    mask = _check_file(X, mask)[1]  # as a whole, so that a refusal names the right row
    is_prefetched = transfers.can_prefetch(X, ())
    size = max((transfers.BLOCK_ENTRIES if is_prefetched else _BLOCK_ENTRIES) // X.shape[1], 1)
    slices = [slice(start, start + size) for start in range(0, len(X), size)]
    blocks = (np.asarray(X)[rows] for rows in slices)
    blocks = transfers.prefetch(blocks) if is_prefetched else blocks
    for rows, block in zip(slices, blocks, strict=True):
        yield rows, block, None if mask is None else mask[rows]
