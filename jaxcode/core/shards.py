"""Rows that `shard` has spread over devices."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float


class Shards(eqx.Module):
    """Rows padded to an equal number a device. Pass it as `X` to `fit`, `encode` or `loss`."""

    X: Float[Array, "padded d"]
    mask: Bool[Array, "padded d"] | None
    weights: Float[Array, " padded"] | None
    """Zero for the padding."""
    counts: tuple[int, ...] = eqx.field(static=True)
    """How many rows each process gave."""

    def padded(self, labels: Any) -> np.ndarray:
        """A label for each row, with the last one repeated for the padding."""
        if len(self.counts) > 1:
            raise ValueError("labels need one process; fit each class's rows by themselves.")
        labels = np.asarray(labels)
        if labels.shape != self.counts:
            raise ValueError(f"labels has shape {labels.shape}; pass one a row, {self.counts}.")
        return np.pad(labels, (0, len(self.X) - len(labels)), "edge")

    def own(self, result: Float[Array, "padded ..."]) -> np.ndarray:
        """This process's rows of a result, such as the codes: on the host, without the padding."""
        parts: dict[int, Any] = {
            part.index[0].start or 0: part.data
            for part in jax.device_put(result, self.X.sharding).addressable_shards
        }
        rows = np.concatenate([parts[start] for start in sorted(parts)])
        return rows[: self.counts[jax.process_index()]]
