"""The model of PCA, and what it infers from part of a row."""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode import projections
from jaxcode.core.batches import Data, observed
from jaxcode.core.chunks import chunk_rows, map_rows
from jaxcode.core.linalg import divide, einsum, epsilon, invert_stack, matmul, row_grams, upright
from jaxcode.ica.model import Unmixing


class Belief(NamedTuple):
    """The Gaussian posterior over each row's coordinates, in probabilistic PCA."""

    means: Float[Array, "n k"]
    spreads: Float[Array, "k k n"]
    """The covariances, in units of the noise's variance."""
    log_det: Float[Array, " n"]
    """Of the inverse of `spreads`."""


class PrincipalComponents(Unmixing):
    """Orthonormal components, which are their own filters.

    With a mask, `encode` gives the expected code under probabilistic PCA (Tipping and Bishop 1999).
    """

    components: Float[Array, "k d"]  # pyright: ignore[reportIncompatibleMethodOverride]
    explained_variance: Float[Array, " k"]  # pyright: ignore[reportIncompatibleMethodOverride]
    noise_variance: Float[Array, ""]
    """The mean variance along the directions left out."""

    trainable: ClassVar[tuple[str, ...]] = ("components",)
    takes_mask: ClassVar[bool] = True

    @classmethod
    def of(cls, mean: Array, directions: Array, variances: Array, total: Array) -> Self:
        """The model with these leading directions, of data with this total variance."""
        k, d = directions.shape
        variances = jnp.maximum(variances, 0)
        noise = jnp.maximum(total - variances.sum(), 0) / max(d - k, 1) if k < d else 0 * total
        return cls(mean[0], 0 * mean[0], total, upright(directions), variances, noise)

    @property
    def filters(self) -> Float[Array, "k d"]:
        return self.components

    def project(self) -> Self:
        return dataclasses.replace(self, components=projections.orthonormal(self.components))

    def prior(self) -> tuple[Float[Array, ""], Float[Array, " k"]]:
        """The noise's variance, kept above rounding, and its ratio to each coordinate's."""
        k, d = self.components.shape
        variances, tiny = self.explained_variance, 8 * epsilon(self.components)
        # With nothing left out, any noise below the least variance gives the same Gaussian.
        noise = jnp.maximum(
            self.noise_variance if k < d else variances[-1] / 2, tiny * variances[0]
        )
        return noise, divide(noise, jnp.maximum(variances - noise, 1e-4 * noise), 1)

    def infer(self, centred: Data) -> Belief:
        """What the observed entries of each row say of its coordinates."""
        assert centred.mask is not None
        C, ridge = self.components, self.prior()[1]
        precisions = row_grams(C, centred.mask.astype(C.dtype))
        spreads, log_det = invert_stack(precisions + jnp.diag(ridge)[..., None], ridge.min())
        targets = matmul(C, observed(centred.X, centred.mask).T)
        return Belief(einsum("ijn,jn->ni", spreads, targets), spreads, log_det)

    def _codes(self, centred: Data) -> Array:
        if centred.mask is None:
            return super()._codes(centred)

        def completed(x: Array, mask: Array) -> Array:
            guess = matmul(self.infer(Data(x, mask)).means, self.components)
            return matmul(jnp.where(mask, x, guess), self.components.T)

        return map_rows(completed, *centred[:2], chunk=rows_a_chunk(*self.components.shape))


def rows_a_chunk(k: int, d: int) -> int:
    """How many rows may each hold a `k` by `k` matrix at once."""
    return chunk_rows(min(max(2**18 // k**2, 32), 2048), max(k * k, d))
