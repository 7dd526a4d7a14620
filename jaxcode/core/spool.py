"""Turns an iterable of batches into one matrix: in memory if it is small, or else in a file.

Learning from batches as they come would forget the early ones whenever they are sorted.
"""

import itertools
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from jaxcode.core import checks, sparse, stored


def is_batches(X: Any) -> bool:
    """Whether `X` is an iterable of matrices, and no matrix itself."""
    if isinstance(X, list | tuple):
        first = X[0] if type(X) in (list, tuple) and X else None
        return getattr(first, "ndim", None) == 2
    is_matrix = hasattr(X, "__array__") or hasattr(X, "shape")
    return isinstance(X, Iterable) and not (is_matrix or isinstance(X, str | bytes | Mapping))


def gather(batches: Iterable[Any], most: int | None) -> tuple[Any, bool]:
    """The rows of all the batches, and whether some were left unread.

    An iterable without a length may be endless, so it is read for at most `most` batches.
    """
    limit, source = None if isinstance(batches, Sized) else most, iter(batches)
    blocks = _checked(itertools.islice(source, limit))
    first = next(blocks, None)
    if first is None:
        raise ValueError("X gave no rows; if it is a used-up generator, make a new one.")
    blocks = itertools.chain([first], blocks)
    rows = _stack_sparse(blocks) if sparse.is_scipy(first) else _write(blocks, first)
    return rows, limit is not None and next(source, None) is not None


def _checked(batches: Iterable[Any]) -> Iterator[Any]:
    """The batches that have rows, as arrays that agree with the first."""
    expected = None
    for number, batch in enumerate(batches):
        name = f"Batch {number} of X"
        if isinstance(batch, Mapping) or is_batches(batch):
            raise ValueError(f"{name} is a {type(batch).__name__}; yield its samples alone.")
        rows = batch if sparse.is_scipy(batch) else np.asarray(checks.array(batch, name))
        checks.float_type(rows.dtype, name)
        if rows.ndim != 2:
            raise ValueError(f"{name} has shape {rows.shape}; reshape it to (rows, n_features).")
        found = rows.shape[1], list(getattr(batch, "columns", ()))
        expected = expected or found
        if found[0] != expected[0]:
            raise ValueError(f"{name} has {found[0]} features, but the first has {expected[0]}.")
        if found[1] and expected[1] and found[1] != expected[1]:
            raise ValueError(f"{name} has other columns than the first; put them in one order.")
        if rows.shape[0]:
            yield rows


def _stack_sparse(blocks: Iterator[Any]) -> Any:
    from scipy.sparse import csr_array, vstack

    return vstack([csr_array(block, copy=True) for block in blocks], format="csr")


def _write(blocks: Iterator[Any], first: np.ndarray) -> np.ndarray:
    dtype, width = np.result_type(first.dtype, np.float32), first.shape[1]
    folder = tempfile.gettempdir()
    room, n = shutil.disk_usage(folder).free // 2, 0
    # The file has no name, so it vanishes with the array, however the process ends.
    with tempfile.SpooledTemporaryFile(stored.LARGE_BYTES) as file:
        for block in blocks:
            block = block.toarray() if sparse.is_scipy(block) else block
            file.write(np.ascontiguousarray(block, dtype).data)
            n += len(block)
            if file.tell() > room:
                raise ValueError(
                    f"The batches of X have filled half of the free space in {folder}. If they "
                    "never end, give max_steps; or else set TMPDIR to a larger disk."
                )
        if file.tell() > stored.LARGE_BYTES:
            file.flush()
            return np.memmap(file, dtype, "r", shape=(n, width))  # pyright: ignore
        file.seek(0)
        return np.frombuffer(file.read(), dtype).reshape(n, width)
