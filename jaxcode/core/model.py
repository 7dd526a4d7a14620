"""What every fitted model offers."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxcode.core import shortcut
from jaxcode.core.saving import Saveable
from jaxcode.core.trees import Module


class Model(Module, Saveable):
    """A fitted model: an immutable pytree that turns samples into codes and back."""

    trainable: ClassVar[tuple[str, ...]]
    """The fields that learning changes. All others are settings."""

    def encode(self, X: ArrayLike, *, mask: ArrayLike | None = None) -> Float[Array, "*n k"]:
        """The code of each row of `X`, or of one sample."""
        codes = shortcut.codes(self, X) if mask is None else None
        return self._encode(X, mask) if codes is None else codes

    @abc.abstractmethod
    def decode(self, Z: ArrayLike) -> Float[Array, "*n d"]:
        """The samples that codes stand for, in the data's own units."""

    @abc.abstractmethod
    def loss(
        self, X: ArrayLike, *, mask: ArrayLike | None = None, weights: ArrayLike | None = None
    ) -> Float[Array, ""]:
        """The method's own objective, as a mean over samples."""

    def reconstruct(self, X: ArrayLike, *, mask: ArrayLike | None = None) -> Float[Array, "*n d"]:
        """`decode(encode(X))`, which also fills in the entries outside the mask."""
        return self.decode(self.encode(X, mask=mask))

    def project(self) -> Self:
        """The nearest model that meets the method's constraints."""
        return self

    def shifted(self, origin: Float[Array, "1 d"]) -> Self:
        """The model of the same data moved by `origin`, if the method moves with its data."""
        raise NotImplementedError

    @abc.abstractmethod
    def _encode(self, X: Any, mask: Any) -> Float[Array, "*n k"]:
        """`encode`, for any input."""

    @abc.abstractmethod
    def _row_like(self) -> Float[Array, "... d"]:
        """A stored array whose last axis has the features."""

    @abc.abstractmethod
    def _at_origin(self) -> tuple[ArrayLike, Self]:
        """What to subtract from rows before they lose digits, and the model of the result."""

    @property
    def _may_stop_short(self) -> bool:
        return False

    @property
    def _needs_nonnegative(self) -> bool:
        return False

    def _reported_codes(self, X: Array) -> tuple[Float[Array, "*n k"], Bool[Array, ""] | None]:
        """The codes, and whether all have converged, if it `_may_stop_short`."""
        return self._encode(X, None), None


def partition[M: Model](model: M) -> tuple[M, M]:
    """Split a model into the arrays to train and the rest. `combine` joins them again."""

    def is_trained(path: tuple[Any, ...], leaf: Any) -> bool:
        return path[0].name in model.trainable and eqx.is_inexact_array(leaf)

    return eqx.partition(model, jax.tree.map_with_path(is_trained, model))


def combine[M: Model](params: M, rest: M) -> M:
    """The model that `partition` split."""
    return eqx.combine(params, rest)
