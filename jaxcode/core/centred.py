"""What models that subtract a mean share: exact centring, and work in chunks of rows."""

import abc
import dataclasses
import math
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from jaxcode.core import checks, inputs, offsets
from jaxcode.core.batches import Data
from jaxcode.core.chunks import map_rows, sweep
from jaxcode.core.model import Model
from jaxcode.core.trees import cast, compiled, compiled_rows, take, with_fields


class CentredModel(Model):
    """A model of `x − mean`. Subclasses see centred rows, a chunk at a time."""

    mean: Float[Array, " d"]
    remainder: Float[Array, " d"]
    """What rounding took from `mean`."""

    takes_mask: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False
    """Whether `_codes` only multiplies whole rows, which may then stay sparse."""

    def _encode(self, X: Any, mask: Any) -> Float[Array, "*n k"]:
        return for_rows(self, "_codes", X, mask)

    def decode(self, Z: ArrayLike) -> Float[Array, "*n d"]:
        return _decode(self, checks.codes(Z, self._code_like()))

    def loss(
        self, X: ArrayLike, *, mask: ArrayLike | None = None, weights: ArrayLike | None = None
    ) -> Float[Array, ""]:
        if inputs.needs_blocks(X, self):
            return inputs.mean_in_blocks(self.loss, X, mask, weights)
        return _loss(self, *_rows(self, X, mask, weights)[:2])

    def shifted(self, origin: Float[Array, "1 d"]) -> Self:
        mean, remainder = offsets.add_exactly(self.mean + self.remainder, origin[0])
        return dataclasses.replace(self, mean=mean, remainder=remainder)

    def unshifted(self, origin: Float[Array, "1 d"] | None) -> Self:
        """The model of the data less `origin`: the inverse of `shifted`."""
        if origin is None:
            return self
        mean = (self.mean - origin[0]) + self.remainder
        return dataclasses.replace(self, mean=mean, remainder=0 * mean)

    def _row_like(self) -> Array:
        return self.mean

    def _at_origin(self) -> tuple[Array, Self]:
        return self.mean, with_fields(self, mean=jax.device_put(np.zeros_like(self.mean)))

    @abc.abstractmethod
    def _code_like(self) -> Array:
        """A stored array with a row for each entry of the code."""

    @abc.abstractmethod
    def _codes(self, centred: Data) -> Float[Array, "n k"]: ...

    @abc.abstractmethod
    def _estimate(self, Z: Float[Array, "n k"]) -> Float[Array, "n d"]:
        """The centred rows that codes stand for."""

    @abc.abstractmethod
    def _objective(self, centred: Data) -> Float[Array, ""]: ...


def for_rows(model: CentredModel, function: str, X: Any, mask: Any) -> Any:
    """The model's method of that name, on the caller's rows or lone sample."""
    if inputs.needs_blocks(X, model):
        return inputs.in_blocks(partial(for_rows, model, function), X, mask)
    return on_centred_rows(model, function, *_rows(model, X, mask))


def _rows(
    model: CentredModel, X: Any, mask: Any, weights: Any = None
) -> tuple[Data, Array | None, bool]:
    """Checked rows, the mean still to subtract from them, and whether `X` was one sample."""
    if not model.takes_mask:
        checks.no_mask(mask, model)
    X, data, lone = inputs.rows_like(X, mask, model.mean, weights)
    rows, origin = offsets.centre_if_lossy(X, data.X, model.mean)
    return data._replace(X=rows), origin, lone


def _centred(model: CentredModel, x: Array, origin: Array | None) -> Array:
    return (x if origin is None else x - origin[None]) - model.remainder[None]


@compiled_rows(2)
def on_centred_rows(
    model: CentredModel, function: str, data: Data, origin: Array | None, lone: bool = False
) -> Any:
    """The model's method of that name, on checked rows less `origin`."""
    model, origin = cast((model, origin), data.X.dtype)

    def part(model: CentredModel, x: Array, mask: Array | None) -> Any:
        return getattr(model, function)(Data(_centred(model, x, origin), mask))

    found = map_rows(Partial(part, model), data.X, data.mask, products=model.is_linear)
    return take(found, 0) if lone else found


@compiled_rows(1)
def _decode(model: CentredModel, Z: Array) -> Array:
    model = cast(model, Z.dtype)
    codes = Z.reshape(math.prod(Z.shape[:-1]), Z.shape[-1])
    rows = map_rows(Partial(lambda model, z: model._estimate(z) + model.mean[None], model), codes)
    return jnp.reshape(rows, (*Z.shape[:-1], len(model.mean)))


@compiled
def _loss(model: CentredModel, data: Data, origin: Array | None) -> Array:
    model, origin = cast((model, origin), data.X.dtype)

    def part(model: CentredModel, shares: Array, x: Array, mask: Any) -> tuple[None, Array]:
        rows = Data(_centred(model, x, origin), mask, shares)
        return None, shares.sum() * model._objective(rows)

    return sweep(Partial(part, model), data.shares, data.X, data.mask)[1]
