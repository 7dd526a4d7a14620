"""The fitted model of nonlinear factor analysis."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxcode.core import arguments, checks
from jaxcode.core.batches import Data, observed
from jaxcode.core.centred import CentredModel, for_rows
from jaxcode.core.chunks import map_rows
from jaxcode.core.linalg import divide, matmul, row_dot, upright_signs
from jaxcode.core.trees import compiled
from jaxcode.losses.ensemble import (
    ACTIVATIONS,
    Gaussian,
    Unknowns,
    hidden_moments,
    output_moments,
    rows_a_chunk,
    unknowns_cost,
)
from jaxcode.nonlinear.beliefs import row_costs
from jaxcode.nonlinear.inference import around, infer, prior_moments

# Entries further out than this many standard deviations are moved in, so that costs stay finite.
_FURTHEST = 1e6


class Posterior(NamedTuple):
    """A mean and a variance for each entry."""

    mean: Float[Array, "*n m"]
    variance: Float[Array, "*n m"]


class BayesianNetwork(CentredModel):
    """A posterior over the network in `(x − mean) / scale = g(sA + a) B + b + noise`."""

    unknowns: Unknowns
    scale: Float[Array, " d"]
    n_samples: Float[Array, ""]
    """How many samples the posterior rests on. `loss` shares the unknowns' cost among them."""
    active_sources: Bool[Array, " k"]
    """The sources that the data says something about. They come first."""
    factorial: bool = eqx.field(static=True)

    trainable: ClassVar[tuple[str, ...]] = ("unknowns",)
    takes_mask: ClassVar[bool] = True

    @property
    def noise_std(self) -> Float[Array, " d"]:
        """The standard deviation of each feature's noise, in the data's units."""
        return self.scale * jax.lax.rsqrt(self.unknowns.noise_scale.precision)

    @property
    def active_units(self) -> Bool[Array, " hidden"]:
        """The hidden units whose weights, both in and out, stand out from their uncertainty."""
        A, B = self.unknowns.A, self.unknowns.B
        listens = jnp.sum(A.mean**2 - A.variance, axis=-2) > 0
        return listens & (jnp.sum(B.mean**2 - B.variance, axis=-1) > 0)

    @property
    def components(self) -> Float[Array, "k d"]:
        """The best linear summary: the change in `x` for one standard deviation of each source."""
        if self.scale.ndim > 1:
            return jax.vmap(lambda model: model.components)(self)
        u = self.unknowns
        mean, spread = prior_moments(u)
        slopes = hidden_moments(u, around(mean[:, None], spread)).slope
        return matmul(spread[:, None] * u.A.mean, slopes * u.B.mean) * self.scale[None]

    def posterior(self, X: ArrayLike, *, mask: ArrayLike | None = None) -> Posterior:
        """The means and variances of each row's sources."""
        return for_rows(self, "_posterior", X, mask)

    def impute(self, X: ArrayLike, *, mask: ArrayLike) -> Posterior:
        """`X` with the entries outside the mask predicted, and their variances, noise included."""
        predicted = for_rows(self, "_predictive", X, mask)
        known = checks.floats(mask, "mask") != 0
        rows = checks.floats(X, "X", self.mean.dtype)
        return Posterior(jnp.where(known, rows, predicted.mean), jnp.where(known, 0, predicted[1]))

    def sample(self, n: int, *, key: PRNGKeyArray) -> Float[Array, "n d"]:
        """New rows: sources from their prior, through the mean network, with noise."""
        return _sample(self, arguments.count(n, "n"), arguments.key(key))

    def standardised(self, centred: Data) -> Data:
        """Centred rows in the network's own units, with zeros outside the mask."""
        X = observed(centred.X, centred.mask) * divide(1, self.scale)[None]
        return centred._replace(X=X.clip(-_FURTHEST, _FURTHEST))

    def units_cost(self, rows: Data) -> Float[Array, ""]:
        """What a cost gains when it is measured in the data's units."""
        return rows.mean(self._units_costs(rows))

    def _units_costs(self, rows: Data) -> Float[Array, " n"]:
        logs = jnp.broadcast_to(jnp.log(jnp.where(self.scale > 0, self.scale, 1)), rows.X.shape)
        return observed(logs, rows.mask).sum(axis=1)

    def ordered(self) -> Self:
        """The same model with its strongest sources first, and their largest effects positive."""
        u, components = self.unknowns, self.components
        strength = row_dot(components, components)[:, 0]
        order = jnp.argsort(jnp.where(self.active_sources, -strength, 1))
        signs = upright_signs(components)

        def flipped(part: Gaussian) -> Gaussian:
            return Gaussian(signs * part.mean, part.log_std)[order]

        unknowns = dataclasses.replace(
            u,
            A=flipped(u.A),
            source_mean=flipped(u.source_mean),
            source_scale=u.source_scale[order],
            source_logit=u.source_logit[order],
        )
        return dataclasses.replace(
            self, unknowns=unknowns, active_sources=self.active_sources[order]
        )

    def _in_chunks(self, function: Callable[[Data], Any], centred: Data) -> Any:
        def part(x: Array, mask: Array | None) -> Any:
            return function(self.standardised(Data(x, mask)))

        return map_rows(part, centred.X, centred.mask, chunk=rows_a_chunk(self.unknowns))

    def _posterior(self, centred: Data) -> Posterior:
        def part(rows: Data) -> Posterior:
            sources = infer(self.unknowns, rows, self.factorial)
            return Posterior(sources.mean.T, sources.variance.T)

        return self._in_chunks(part, centred)

    def _predictive(self, centred: Data) -> Posterior:
        def part(rows: Data) -> Posterior:
            mean, variance = output_moments(
                self.unknowns, infer(self.unknowns, rows, self.factorial)
            )
            scale = self.scale[None]
            variance = scale**2 * variance.T + self.noise_std[None] ** 2
            return Posterior(self.mean[None] + scale * mean.T, variance)

        return self._in_chunks(part, centred)

    def _code_like(self) -> Array:
        return self.unknowns.A.mean

    def _codes(self, centred: Data) -> Array:
        return self._posterior(centred).mean

    def _estimate(self, Z: Array) -> Array:
        u = self.unknowns
        hidden = ACTIVATIONS[u.activation](matmul(Z, u.A.mean) + u.a.mean[None])
        return (matmul(hidden, u.B.mean) + u.b.mean[None]) * self.scale[None]

    def _row_costs(self, centred: Data) -> Float[Array, " n"]:
        def part(rows: Data) -> Array:
            # Danskin's rule: at their optimum, the sources' own change adds nothing to a gradient.
            sources = infer(*jax.lax.stop_gradient((self.unknowns, rows)), self.factorial)
            return row_costs(self.unknowns, sources, rows)

        return self._in_chunks(part, centred) + self._units_costs(centred)

    def _objective(self, centred: Data) -> Array:
        return (
            centred.mean(self._row_costs(centred)) + unknowns_cost(self.unknowns) / self.n_samples
        )


@compiled
def _sample(model: BayesianNetwork, n: int, key: PRNGKeyArray) -> Array:
    u, (choice_key, source_key, noise_key) = model.unknowns, jax.random.split(key, 3)
    k, dtype = len(u.A.mean), model.mean.dtype
    chosen = (
        jnp.arange(k)[None],
        jax.random.categorical(choice_key, u.source_logit.mean, shape=(n, k)),
    )
    spread = jax.lax.rsqrt(u.source_scale.precision)[chosen]
    sources = u.source_mean.mean[chosen] + spread * jax.random.normal(source_key, (n, k), dtype)
    noise = jax.random.normal(noise_key, (n, len(model.mean)), dtype)
    return model.decode(sources) + model.noise_std[None] * noise
