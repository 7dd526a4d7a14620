"""Data with its mask and weights: its summaries, and batches of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxcode.core import devices, platforms
from jaxcode.core.chunks import GREATEST, map_rows, sweep
from jaxcode.core.lazy import LazyRows, is_lazy
from jaxcode.core.linalg import divide, matmul
from jaxcode.core.sparse import Sparse
from jaxcode.core.trees import take

_RESIDENT_ENTRIES = 2**22


class Data(NamedTuple):
    """Rows to learn from. Entries of `X` outside the mask may hold anything.

    In a fit `X` and the mask may be `LazyRows`, which `sweep` and `take` turn into arrays.
    """

    X: Float[Array, "n d"]
    mask: Bool[Array, "n d"] | None = None
    weights: Float[Array, " n"] | None = None
    labels: Int[Array, " n"] | None = None

    @property
    def shares(self) -> Float[Array, " n"]:
        """The weights, scaled to sum to one."""
        if self.weights is None:
            return jnp.full(len(self.X), 1 / len(self.X), self.X.dtype)
        return divide(self.weights, self.weights.sum())

    @property
    def n_counted(self) -> Float[Array, ""]:
        """How many rows have any weight."""
        if self.weights is None:
            return jnp.asarray(len(self.X), self.X.dtype)
        return jnp.sum(self.weights > 0, dtype=self.X.dtype)

    @property
    def n_resident(self) -> int:
        """How many rows may be dense in memory at once."""
        if not isinstance(self.X, LazyRows):
            return len(self.X)
        return min(len(self.X), max(_RESIDENT_ENTRIES // self.X.read_width, 256))

    def mean(self, values: Float[Array, " n"]) -> Float[Array, ""]:
        """The weighted mean of one value a row."""
        return jnp.sum(self.shares * values)

    def column_means(self) -> Float[Array, "1 d"]:
        """The weighted mean of each column's observed entries; zero where there are none."""
        if isinstance(self.X, Sparse):
            return matmul(self.shares[None], self.X)
        return divide(*self._column_sums(lambda x: x))

    def mean_square(self, centre: Float[Array, "1 d"] | float = 0.0) -> Float[Array, ""]:
        """The weighted mean square of the observed entries, about `centre`."""
        if isinstance(self.X, Sparse):
            d = self.X.shape[1]
            return self.mean(self.squared_lengths(jnp.broadcast_to(centre, (1, d)))) / d
        squares, seen = self._column_sums(lambda x: (x - centre) ** 2)
        return divide(squares.sum(), seen.sum())

    def squared_lengths(self, centre: Float[Array, "1 d"] | None = None) -> Float[Array, " n"]:
        """Each row's sum of squares about `centre`, over its observed entries."""

        def part(x: Any, mask: Array | None) -> Array:
            x = x if centre is None else x - centre
            if isinstance(x, Sparse):
                return x.squared_lengths()
            return jnp.sum(observed(x, mask) ** 2, axis=1)

        return map_rows(part, self.X, self.mask, products=True)

    def column_range(self, known: tuple[Array, Array] | None = None) -> tuple[Array, Array]:
        """Each column's least and greatest entry that counts, widened to a `known` range."""

        def part(shares: Array, x: Array, mask: Array | None) -> tuple[None, Array]:
            if mask is None and self.weights is None:
                return None, jnp.stack([-x.min(axis=0), x.max(axis=0)])
            counts = shares[:, None] > 0 if mask is None else (shares[:, None] > 0) & mask
            return None, jnp.stack([jnp.where(counts, v, -jnp.inf).max(axis=0) for v in (-x, x)])

        far = sweep(part, self.shares, self.X, self.mask, combine=GREATEST)[1]
        if known is not None:
            far = jnp.maximum(far, jnp.concatenate([-known[0], known[1]]))
        far = jnp.where(far == -jnp.inf, 0, far)
        return -far[:1], far[1:]

    def filled(self, index: Int[Array, " size"], means: Float[Array, "1 d"]) -> Array:
        """The rows at `index`, with `means` in place of missing entries: for a first guess."""
        rows = self.rows(index)
        return rows.X if rows.mask is None else jnp.where(rows.mask, rows.X, means)

    def _column_sums(self, function: Callable[[Array], Array]) -> tuple[Array, Array]:
        """Each column's sum of `function` over its observed entries, and their share."""

        def part(shares: Array, x: Array, mask: Array | None) -> tuple[None, tuple[Array, Array]]:
            terms = observed(function(x), mask), observed(jnp.ones_like(x), mask)
            return None, jax.tree.map(lambda a: jnp.sum(shares[:, None] * a, 0)[None], terms)

        return sweep(part, self.shares, self.X, self.mask)[1]

    def everywhere(self, holds: Callable[[Array], Array]) -> Bool[Array, ""]:
        """Whether a condition that the input checks test holds for each observed entry."""
        if is_lazy(self.X):
            return jnp.array(True)
        return map_rows(lambda x, mask: holds(observed(x, mask)).all(-1), *self[:2]).all()

    def is_valid(self) -> Bool[Array, ""]:
        """What the input checks ask, for a trace, where they cannot see the values."""
        finite = self.everywhere(jnp.isfinite)
        if self.mask is not None and not is_lazy(self.mask):
            finite &= self.mask.any()
        if self.weights is not None:
            finite &= (self.weights.min() >= 0) & (self.shares.sum() > 0)
        return finite

    def draw(self, size: int, key: PRNGKeyArray) -> "Data":
        """A random batch. Rows come in proportion to their weights, so the batch has none."""
        return self.rows(draw_rows(self.weights, len(self.X), size, key))

    def batch(self, size: int | None, key: PRNGKeyArray) -> "Data":
        """What one step learns from: the rows of `draw`, left on their devices; with None, all."""
        return self if size is None else self.at(draw_rows(self.weights, len(self.X), size, key))

    def at(self, index: Int[Array, " size"] | None) -> "Data":
        """Like `rows`, but each stays on its device, among weightless ones. None stands for all."""
        if index is None:
            return self
        n_devices = devices.n_holding(len(self.X))
        if n_devices == 1:
            return self.rows(index)
        room = min(len(index), 9 * len(index) // (8 * n_devices) + 2)

        def own(X: Array, mask: Array | None) -> tuple[Data, None]:
            local = index - len(X) * devices.place().astype(index.dtype)
            mine = (local >= 0) & (local < len(X))
            (places,) = jnp.nonzero(mine, size=len(index))
            # Only very uneven weights overfill a device. Some of its rows then stand in for all.
            slots, count = jnp.arange(room, dtype=X.dtype), mine.sum(dtype=X.dtype)
            stride = jnp.maximum(count / room, 1)
            rows = Data(X, mask).rows(local[places[(slots * stride).astype(int)]])
            return rows._replace(weights=jnp.where(slots < count, stride, 0)), None

        return devices.on_each(own, self.X, self.mask)[0]

    def at_most(self, size: int, key: PRNGKeyArray) -> "Data":
        """All the rows, or a draw of `size` if there are more."""
        return self.draw(size, key) if len(self.X) > size else self

    def rows(self, index: Int[Array, "*size"]) -> "Data":
        """The rows at `index`, without weights."""
        return take(Data(self.X, self.mask), index)


def draw_rows(
    weights: Float[Array, " n"] | None, n: int, size: int, key: PRNGKeyArray
) -> Int[Array, " size"]:
    """One random row from each of `size` equal stretches of the data, measured by weight.

    Whole weights draw the same rows as repeating the rows would.
    """
    dtype = jnp.float32 if weights is None else weights.dtype
    offset = jax.random.uniform(key, (size,), jnp.float32).astype(dtype)
    stretch = jnp.arange(size)
    if weights is None and n > 2**22:  # float32 cannot address every row
        width = -(-n // size)
        return (stretch * width + (offset * width).astype(int)) % n
    position = jnp.minimum((stretch.astype(dtype) + offset) / size, 1 - 2.0**-23)
    if weights is None:
        return (position * n).astype(int)
    n_devices = devices.n_holding(n)

    def search(weights: Array) -> tuple[None, Array]:
        ends = jnp.cumsum(weights)
        total = ends[-1]
        if n_devices > 1:
            totals = jnp.cumsum(devices.total(total, jax.lax.all_gather))
            ends, total = ends + jnp.pad(totals, (1, 0))[devices.place()], totals[-1]
        # Unrolled, the binary search is one kernel on an accelerator, and not four a level.
        method = "scan_unrolled" if platforms.is_accelerated() else "scan"
        passed = jnp.searchsorted(ends, position * total, side="right", method=method)
        return None, passed if n_devices == 1 else devices.total(passed)

    return (search(weights) if n_devices == 1 else devices.on_each(search, weights))[1]


def observed(values: Array, mask: Array | None) -> Array:
    """`values` where the mask is true and zero elsewhere: for sums over observed entries."""
    return values if mask is None else jnp.where(mask, values, 0)
