"""Filters on whitened data: the model, the frame and the checks that the ICA methods share."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode.core import checks, host, offsets
from jaxcode.core.batches import Data
from jaxcode.core.centred import on_centred_rows
from jaxcode.core.linalg import matmul, row_dot, row_norm, unit_rows, upright_signs
from jaxcode.core.method import Frame, Learner, Method
from jaxcode.core.stored import Stored
from jaxcode.core.trees import cast, compiled, is_eager
from jaxcode.ica.model import Unmixing
from jaxcode.ica.objectives import Filters, Objective, dual
from jaxcode.ica.whiten import Whitening, find_whitening, leading


class IndependentComponents(Unmixing):
    """A fixed whitening, then the learned matrix `unmixer`. The codes have unit variance."""

    whitener: Float[Array, "r d"]
    dewhitener: Float[Array, "r d"]
    unmixer: Float[Array, "k r"]
    objective: Objective

    trainable: ClassVar[tuple[str, ...]] = ("unmixer",)

    @property
    def filters(self) -> Float[Array, "k d"]:
        return matmul(self.unmixer, self.whitener)

    @property
    def components(self) -> Float[Array, "k d"]:
        return matmul(self.objective.mixer(self.unmixer), self.dewhitener)

    @property
    def explained_variance(self) -> Float[Array, " k"]:
        return jnp.sum(self.components**2, axis=-1)

    def project(self) -> Self:
        spanned = jnp.where(row_norm(self.dewhitener).T > 0, self.unmixer, 0)
        return dataclasses.replace(self, unmixer=self.objective.project(spanned))

    def _code_like(self) -> Array:
        return self.unmixer

    def _codes(self, centred: Data) -> Array:
        if len(centred.X) > len(self.unmixer):
            return super()._codes(centred)
        return matmul(matmul(centred.X, self.whitener.T), self.unmixer.T)

    def _objective(self, centred: Data) -> Array:
        white = centred._replace(X=matmul(centred.X, self.whitener.T))
        return self.objective.value(white, self.unmixer)


class Learned(NamedTuple):
    """A learner's model of whitened data."""

    unmixer: Filters
    objective: Objective


class Whitened(NamedTuple):
    """The frame of whitened data."""

    whitening: Whitening

    def enter(self, raw: Any, data: Data) -> Data:
        X, origin = offsets.centre_if_lossy(raw, data.X, self.whitening.mean)
        if isinstance(X, Stored):
            whiten = jax.tree_util.Partial(_white_rows, self.whitening, None)
            white: Any = X.through(whiten, len(self.whitening.filters))
            return data._replace(X=white)
        return data._replace(X=_white_rows(self.whitening, origin, X))

    def leave(self, model: Learned) -> IndependentComponents:
        """The whole model, with its strongest groups first and their largest entries positive."""
        white, size = self.whitening, model.objective.group_size
        components = matmul(model.objective.mixer(model.unmixer), white.components)
        variances = row_dot(components, components).reshape(-1, size)
        first = size * jnp.arange(len(variances))[:, None]
        order = (first + jnp.argsort(-variances, axis=1))[jnp.argsort(-variances.sum(axis=1))]
        return IndependentComponents(
            white.mean,
            white.remainder,
            white.total_variance,
            white.filters,
            white.components,
            (upright_signs(components) * model.unmixer)[order.ravel()],
            model.objective.reordered(order.ravel()),
        )


def _white_rows(white: Whitening, origin: Array | None, X: Array) -> Array:
    return on_centred_rows(white, "_codes", Data(X), origin)


class WhitenedMethod(Method):
    """A method that learns filters on whitened data."""

    n_components: Any = eqx.field(static=True)
    """A count; `ICA` alone may leave it to the data, as None."""

    @abc.abstractmethod
    def _dimensions(self) -> tuple[int | None, int]:
        """How many principal directions to keep (None for all), and the least rank that will do."""

    def _reads_files(self, shape: tuple[int, ...]) -> bool:
        return shape[0] > shape[1]

    def _check(self, data: Data, init: Any, origin: Array | None) -> Any:
        checks.no_mask(data.mask, self)
        if init is None:
            return None
        size = self.n_components or len(checks.array(getattr(init, "components", init), "init"))
        return checks.components(init, (size, data.X.shape[1]))

    def _prepare(self, raw: Any, data: Data, init: Any) -> tuple[Data, Any, Frame]:
        init = self._check(data, init, None)
        eager = is_eager(data)
        if self.n_components is None and not eager:
            raise ValueError("A trace hides the rank of X; give n_components, as in ICA(8).")
        data = host.placed(data) if eager else data
        size, least_rank = self._dimensions()
        if self.n_components is None and init is not None:
            size = least_rank = len(init)
        white = find_whitening(raw, data, size, least_rank)
        if self.n_components is None and size is None:
            white = leading(white, int(white.rank))
        frame = Whitened(white)
        data = frame.enter(raw, data)
        if not eager:  # too low a rank cannot be refused here, so it spoils the fit
            data = data._replace(X=jnp.where(white.rank < least_rank, jnp.nan, data.X))
        return data, None if init is None else _whiten_components(init, white), frame

    def _class_learner(self, data: Data, batch_size: int | None) -> Learner:
        raise ValueError(
            f"{type(self).__name__} only turns a subspace, which changes no reconstruction; "
            "classify with PCA."
        )


@compiled
def _whiten_components(components: Array, white: Whitening) -> Array:
    return matmul(cast(components, white.filters.dtype), white.filters.T)


def first_filters(
    data: Data, k: int, mixer: Float[Array, "k r"] | None, key: PRNGKeyArray
) -> Filters:
    """Random unit filters, or those that undo `mixer`."""
    filters = jax.random.normal(key, (k, data.X.shape[1]), data.X.dtype)
    if mixer is not None:
        # Zero and repeated components carry no direction of their own.
        cosines = jnp.abs(matmul(unit_rows(mixer), unit_rows(mixer).T))
        spare = (jnp.tril(cosines, -1).max(axis=1) > 0.9999) | (jnp.diag(cosines) == 0)
        filled = jnp.where(spare[:, None], row_norm(mixer).mean() * unit_rows(filters), mixer)
        filters = jnp.where(row_norm(mixer).any(), dual(filled), filters)
    return unit_rows(filters)
