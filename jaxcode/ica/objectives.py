"""What the ICA methods minimise on whitened data, and where their filters may lie."""

import abc
import dataclasses
import math
from typing import TYPE_CHECKING, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcode import losses, projections
from jaxcode.core.batches import Data
from jaxcode.core.linalg import matmul, unit_rows
from jaxcode.core.saving import Saveable

Filters = Float[Array, "k r"]

GAUSSIAN_VALUE = {"logcosh": 0.374567207491438, "exp": -math.sqrt(0.5), "cube": -0.75}
"""The mean of each contrast over a standard normal source."""


def contrast(name: str, y: Array) -> tuple[Array, Array, Array]:
    """`G(y)` and its first two derivatives. Super-Gaussian sources lower the mean of `G`."""
    if name == "logcosh":
        slope = jnp.tanh(y)
        return jnp.abs(y) - jnp.log(1 + jnp.abs(slope)), slope, 1 - slope**2
    if name == "exp":
        bell = jnp.exp(-(y**2) / 2)
        return -bell, y * bell, (1 - y**2) * bell
    return -(y**4) / 4, -(y**3), -3 * y**2


def dual(rows: Float[Array, "*n k r"]) -> Float[Array, "*n k r"]:
    """The transposed pseudo-inverse, which turns filters into components and back."""
    wide = rows if rows.shape[-2] <= rows.shape[-1] else rows.mT
    gram = matmul(wide, wide.mT)
    # A null direction is a zero row here; a one on the diagonal keeps it zero.
    identity = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=gram.dtype), gram.shape)
    found = jnp.linalg.solve(jnp.where(gram == 0, identity, gram), wide)
    return found if wide is rows else found.mT


class Objective(Saveable):
    """A loss on whitened rows, with the set that its filters lie in."""

    if TYPE_CHECKING:

        @property
        def group_size(self) -> int: ...

    orthonormal: ClassVar[bool]
    """Whether the filters are orthonormal, or just of unit length."""

    @abc.abstractmethod
    def value(self, white: Data, W: Filters) -> Float[Array, ""]:
        """The mean loss."""

    def project(self, W: Filters) -> Filters:
        """The nearest allowed filters."""
        return projections.orthonormal(W) if self.orthonormal else unit_rows(W)

    def mixer(self, W: Filters) -> Filters:
        """The components, in whitened coordinates."""
        return W if self.orthonormal else dual(W)

    def reordered(self, order: Int[Array, " k"]) -> Self:
        """The objective for the filters in another order."""
        return self


class Contrast(Objective):
    """`Σ sign · (G(y) − G(ν))` for orthonormal filters, where `ν` is a Gaussian source."""

    signs: Float[Array, " k"]
    """1 for each super-Gaussian source, and −1 for each sub-Gaussian one."""
    name: str = eqx.field(static=True)

    group_size: ClassVar[int] = 1  # pyright: ignore[reportIncompatibleMethodOverride]
    orthonormal: ClassVar[bool] = True

    def value(self, white: Data, W: Filters) -> Array:
        values = contrast(self.name, matmul(white.X, W.T))[0] - GAUSSIAN_VALUE[self.name]
        return white.mean(matmul(values, self.signs))

    def reordered(self, order: Array) -> Self:
        return dataclasses.replace(self, signs=self.signs[order])


class Likelihood(Objective):
    """The negative log likelihood, for `y = scale · z` and `p(y) ∝ exp(−y²/2) cosh(y)^∓1`."""

    signs: Float[Array, " k"]
    scales: Float[Array, " k"]

    group_size: ClassVar[int] = 1  # pyright: ignore[reportIncompatibleMethodOverride]
    orthonormal: ClassVar[bool] = False

    def value(self, white: Data, W: Filters) -> Array:
        W = self.scales[:, None] * W
        y = matmul(white.X, W.T)
        energy = jnp.sum(y**2 / 2 + self.signs[None] * contrast("logcosh", y)[0], axis=1)
        return white.mean(energy) + log_normaliser(self.signs) - jnp.linalg.slogdet(W)[1]

    def mixer(self, W: Filters) -> Filters:
        return jnp.linalg.inv(W).mT

    def reordered(self, order: Array) -> Self:
        return dataclasses.replace(self, signs=self.signs[order], scales=self.scales[order])


def log_normaliser(signs: Float[Array, " k"]) -> Float[Array, ""]:
    """The sum over sources of `log ∫ exp(−y²/2) cosh(y)^(−sign) dy`."""
    peaked, flat = 0.6195404611792749, 0.5 + math.log(2 * math.pi) / 2
    return jnp.sum(peaked * (1 + signs) + flat * (1 - signs)) / 2


class SmoothL1(Objective):
    """`losses.orthonormal_ica`."""

    smoothing: Float[Array, ""]
    group_size: int = eqx.field(static=True)  # pyright: ignore[reportIncompatibleMethodOverride]

    orthonormal: ClassVar[bool] = True

    def value(self, white: Data, W: Filters) -> Array:
        return losses.orthonormal_ica(
            white.X, W, smoothing=self.smoothing, group_size=self.group_size, weights=white.weights
        )


class ReconstructiveL1(Objective):
    """`losses.rica`."""

    weight: Float[Array, ""]
    smoothing: Float[Array, ""]
    group_size: int = eqx.field(static=True)  # pyright: ignore[reportIncompatibleMethodOverride]

    orthonormal: ClassVar[bool] = False

    def value(self, white: Data, W: Filters) -> Array:
        return losses.rica(
            white.X,
            W,
            self.weight,
            smoothing=self.smoothing,
            group_size=self.group_size,
            weights=white.weights,
        )
