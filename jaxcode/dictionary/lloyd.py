"""Lloyd's step for k-means: each row to its nearest centre, and each centre to its rows' mean."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxcode.core import platforms
from jaxcode.core.batches import Data, observed
from jaxcode.core.chunks import chunk_rows, sweep, usual_rows
from jaxcode.core.lazy import is_lazy
from jaxcode.core.linalg import divide, first_largest, matmul
from jaxcode.core.segments import sum_by_label
from jaxcode.dictionary.constraints import Atoms
from jaxcode.dictionary.model import Dictionary
from jaxcode.dictionary.updates import Memory, Rule, Statistics
from jaxcode.encoders.greedy import closeness
from jaxcode.encoders.problem import Rows

_SCORES_A_CHUNK = 2**21
# Up to here, a CPU adds up the clusters faster by a product with one-hot codes than by a scatter.
_FEW_CENTRES = 64


class Lloyd(Rule):
    """Keeps each row's label for its code, and half its squared length."""

    n_centres: int

    def start(self, model: Dictionary, data: Data) -> Memory:
        return Memory(jnp.zeros(len(data.X), jnp.int32), data.squared_lengths() / 2)

    def step(
        self, model: Dictionary, memory: Memory, data: Data, momentum: Array
    ) -> tuple[Atoms, Memory, Statistics]:
        centres, k = model.components, self.n_centres

        def visit(shares: Array, rows: Rows, halves: Array) -> tuple[Array, tuple[Array, ...]]:
            scores = closeness(centres, rows)
            labels = first_largest(scores)
            members = jnp.where(
                labels[None] == jnp.arange(k, dtype=jnp.int32)[:, None], shares[None], 0
            )

            def total(values: Array) -> Array:
                if is_lazy(values) or (k <= _FEW_CENTRES and not platforms.is_accelerated()):
                    return matmul(members, values)
                return sum_by_label(shares[:, None] * values, labels, k)

            sizes = members.sum(axis=1, keepdims=True)
            seen = sizes if rows.mask is None else total(rows.mask.astype(shares.dtype))
            loss = jnp.sum(shares * (halves - scores.max(axis=1)))
            return labels, (total(observed(*rows)), sizes, seen, loss)

        # Without a mask, no temporary is as wide as the data, so chunks can be long.
        is_narrow = data.mask is None and k <= _FEW_CENTRES
        chunk = chunk_rows(_SCORES_A_CHUNK // k, k) if is_narrow else usual_rows(max(centres.shape))
        rows = Rows(data.X, data.mask)
        labels, (sums, sizes, seen, loss) = sweep(
            visit, data.shares, rows, memory.extra, chunk=chunk, products=True
        )
        loss = self._accurate(loss, data.mean(memory.extra), centres, data, labels)
        found = Statistics(jnp.diag(sizes[:, 0]), sums - seen * centres, loss, 0 * loss)
        return divide(sums, seen, centres), Memory(labels, memory.extra), found

    def expand(self, codes: Array) -> Bool[Array, "n k"]:
        return jax.nn.one_hot(codes, self.n_centres, dtype=bool)
