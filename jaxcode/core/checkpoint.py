"""The state of an eager fit on disk, from which the same call carries on."""

import os
import re
import time
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcode.core import files, gradient, sparse
from jaxcode.core.loop import Job, Run
from jaxcode.core.trees import is_float

# Between two writes, the fit runs for at least this many times as long as a write takes.
_WORK_A_WRITE = 10
_BLOCK_ENTRIES = 2**20


class Checkpoint:
    """A file that only the fit that wrote it may read or replace."""

    def __init__(self, path: str | os.PathLike[str], job: Job, given: Any):
        """`given` holds the caller's own arrays: `X`, and the others that have a row each."""
        self.path, self.next_write = Path(path), 0.0
        if not self.path.resolve().parent.is_dir():
            raise ValueError(f"checkpoint is in a folder that does not exist: {path}; make it.")
        settings = job.method, job.init, job.key, job.tol, job.restarts, job.learner
        self.identity = {"data": _digest(given), "settings": _digest(settings, _describe(settings))}

    def restore(self, like: Run) -> tuple[Run, np.ndarray] | None:
        """The runs and their history so far, or None if the fit has not begun."""
        if not self.path.exists():
            return None
        remedy = "delete it to start again, or name another file"
        with self.path.open("rb") as file:
            try:
                arrays = files.read(file)
                changed = [name for name, mark in self.identity.items() if arrays[name] != mark]
            except files.UNREADABLE as error:
                raise ValueError(f"{self.path} is damaged, or no checkpoint; {remedy}.") from error
        leaves, structure = jax.tree.flatten(like)
        found = [arrays.get(f"state.{i}") for i in range(len(leaves))]
        if any(a is None or a.shape[1:] != b.shape[1:] for a, b in zip(found, leaves, strict=True)):
            changed = changed or ["settings"]
        if changed:
            raise ValueError(f"{self.path} is from a fit with other {changed[0]}; {remedy}.")
        return jax.tree.unflatten(structure, found), arrays["history"]

    def offer(self, groups: list[Run], history: tuple[np.ndarray, ...], *, last: bool) -> None:
        """Write the state, if that is due or it is the `last`."""
        began = time.perf_counter()
        if began < self.next_write and not last:
            return
        leaves = zip(*map(jax.tree.leaves, jax.device_get(groups)), strict=True)
        state = {f"state.{i}": np.concatenate(parts) for i, parts in enumerate(leaves)}
        files.write(self.path, state | self.identity | {"history": np.hstack(history)})
        self.next_write = began + (1 + _WORK_A_WRITE) * (time.perf_counter() - began)


def _describe(settings: Any) -> str:
    """What the leaves leave out: classes, static fields, and what any optimiser computes."""
    text, method = str(jax.tree.structure(settings)), settings[0]
    optimizer = getattr(getattr(method, "method", method), "optimizer", None)
    if optimizer is not None:

        def step(x: jax.Array) -> Any:
            state = gradient.start_optimizer(optimizer, x)
            return gradient.descend(optimizer, state, x, jnp.sum, None)

        text += str(jax.make_jaxpr(step)(np.ones((2, 2), np.float32)))
    return re.sub(r" at (0x[0-9a-f]+|\S+:\d+)", "", text)


def _digest(tree: Any, text: str = "") -> np.ndarray:
    digest = zlib.crc32(text.encode())
    for leaf in jax.tree.leaves(tree):
        if sparse.is_scipy(leaf):
            parts = leaf.data, leaf.indices.astype(np.int64), leaf.indptr.astype(np.int64)
        elif jnp.issubdtype(getattr(leaf, "dtype", bool), jax.dtypes.prng_key):
            parts = (jax.random.key_data(leaf),)
        else:
            parts = (leaf if is_float(leaf) or hasattr(leaf, "shape") else repr(leaf),)
        for part in parts:
            part = np.atleast_1d(np.asarray(part))
            digest = zlib.crc32(str(part.shape).encode(), digest)
            rows = max(_BLOCK_ENTRIES * len(part) // max(part.size, 1), 1)
            for start in range(0, len(part), rows):
                digest = zlib.crc32(part[start : start + rows].tobytes(), digest)
    return np.array(digest)
