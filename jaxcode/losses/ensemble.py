"""The cost of ensemble learning (Lappalainen and Honkela 2000), for `x = g(sA + a) B + b + noise`.

Inside this module samples run along the last axis, which keeps work on small matrices vectorised.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxcode.core import arguments, checks, platforms
from jaxcode.core.batches import observed
from jaxcode.core.chunks import chunk_rows, map_rows
from jaxcode.core.linalg import cholesky_stack, matmul, mix
from jaxcode.core.saving import Saveable
from jaxcode.core.trees import cast


@jax.custom_jvp
def _asinh(y: Array) -> Array:
    # Several times quicker than `jnp.arcsinh`, which spends its time on tiny and huge arguments.
    return jnp.sign(y) * jnp.log(jnp.abs(y) + jnp.sqrt(1 + y**2))


_asinh.defjvps(lambda tangent, _, y: tangent * jax.lax.rsqrt(1 + y**2))

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "asinh": _asinh,
    "tanh": jnp.tanh,
    "linear": lambda y: y,
}

_HALF_LOG_TAU = math.log(2 * math.pi) / 2
_TOP_SCALE = math.log(100)
# Keeps the quadrature's nodes far enough apart for float32.
_LEAST_VARIANCE = 1e-6
# The nodes beside the middle one, with their weights.
_NODES = (-(3**0.5), 1 / 6), (3**0.5, 1 / 6)


class Gaussian(Saveable):
    """A posterior over each entry of an array. With no `log_std`, the values are known."""

    mean: Float[Array, "*shape"]
    log_std: Float[Array, "*shape"] | None = None

    @property
    def variance(self) -> Float[Array, "*shape"]:
        return 0 * self.mean if self.log_std is None else jnp.exp(2 * self.log_std)

    @property
    def precision(self) -> Float[Array, "*shape"]:
        """The mean of `e^(−2v)`, where this is the posterior over a log standard deviation `v`."""
        # The cap keeps a mixture's unused component, whose scale drifts, from overflowing.
        return jnp.exp(jnp.minimum(2 * self.variance - 2 * self.mean, 50))

    def __getitem__(self, index: object) -> "Gaussian":
        return jax.tree.map(lambda part: part[index], self)


class Unknowns(Saveable):
    """The posterior over all but the sources. A scale is a log standard deviation."""

    A: Gaussian
    """`(k, hidden)`, under N(0, 1)."""
    a: Gaussian
    B: Gaussian
    """`(hidden, d)`; each row under its `unit_scale`."""
    b: Gaussian
    unit_scale: Gaussian
    noise_scale: Gaussian
    source_scale: Gaussian
    """`(k, m)`, for sources that are mixtures of `m` Gaussians; so are the next two."""
    source_mean: Gaussian
    source_logit: Gaussian
    prior_mean: Gaussian
    """`(5,)`: the means of the priors over `a`, `b` and the three scales."""
    prior_scale: Gaussian
    """`(7,)`: the scales of those priors, then of the zero-mean ones over means and logits."""
    activation: str = eqx.field(default="tanh", static=True)
    """`g`: `"tanh"`, `"asinh"` or `"linear"`."""

    @classmethod
    def known(
        cls,
        A: ArrayLike,
        a: ArrayLike,
        B: ArrayLike,
        b: ArrayLike,
        *,
        noise_std: ArrayLike,
        activation: str = "tanh",
    ) -> Self:
        """A network without doubt, whose sources are standard normal."""
        A, a, B, b = (jnp.asarray(checks.floats(part, "The layers")) for part in (A, a, B, b))
        noise = jnp.broadcast_to(jnp.log(jnp.asarray(noise_std, b.dtype)), b.shape)
        source, priors = 0 * A[:, :1], (jnp.zeros(n, b.dtype) for n in (5, 7))
        parts: Any = map(Gaussian, (A, a, B, b, 0 * a, noise, source, source, source, *priors))
        return cls(
            *parts, activation=arguments.choice(activation, "activation", tuple(ACTIVATIONS))
        )

    @property
    def groups(self) -> tuple[Gaussian, ...]:
        """The unknowns whose priors are learned, in the order of `prior_scale`."""
        scales = self.unit_scale, self.noise_scale, self.source_scale
        return self.a, self.b, *scales, self.source_mean, self.source_logit


class Sources(NamedTuple):
    """A Gaussian posterior over each sample's sources."""

    mean: Float[Array, "k n"]
    root: Float[Array, "k k n"]
    """The covariance is `root rootᵀ`, with `root` lower triangular."""

    @property
    def variance(self) -> Float[Array, "k n"]:
        return jnp.sum(self.root**2, axis=1)

    @property
    def entropy(self) -> Float[Array, " n"]:
        diagonal = jnp.stack([self.root[i, i] for i in range(len(self.root))])
        return jnp.sum(jnp.log(jnp.abs(diagonal)) + _HALF_LOG_TAU + 0.5, axis=0)


def ensemble_cost(
    X: ArrayLike,
    unknowns: Unknowns,
    means: Any,
    covariances: Any,
    *,
    n_samples: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The negative evidence bound a sample, in nats, with every constant.

    `means`, `(n, k)`, and `covariances`, `(n, k, k)`, are the posterior over each row's sources;
    variances, `(n, k)`, make it factorial. The cost of the `unknowns` is shared among `n_samples`:
    by default, the rows counted by their weights.
    """
    data, _ = checks.samples(X, mask, unknowns.b.mean, weights)
    shape = len(data.X), len(unknowns.A.mean)
    means, covariances = checks.floats(means, "means"), checks.floats(covariances, "covariances")
    if means.shape != shape or covariances.shape not in (shape, (*shape, shape[1])):
        raise ValueError(
            f"means has shape {means.shape} and covariances {covariances.shape}; they need "
            f"{shape}, and {(*shape, shape[1])} or {shape}."
        )
    if n_samples is None:
        n_samples = shape[0] if data.weights is None else data.weights.sum()
    count = arguments.number(n_samples, "n_samples", positive=True)
    data, unknowns, means, covariances, count = cast(
        (data, unknowns, means, covariances, count), data.X.dtype
    )

    def rows(x: Array, mask: Array | None, mean: Array, spread: Array) -> Array:
        spread = spread if spread.ndim == 3 else jax.vmap(jnp.diag)(spread)
        sources = Sources(mean.T, cholesky_stack(spread.transpose(1, 2, 0)))
        return sample_costs(unknowns, sources, x.T, mask if mask is None else mask.T)

    def compute_costs(*arrays: Any) -> Array:
        return map_rows(rows, *arrays, chunk=rows_a_chunk(unknowns))

    costs = platforms.specialise(compute_costs, data.X, data.mask, means, covariances)
    return data.mean(costs) + unknowns_cost(unknowns) / count


def surprise(squared_distance: Array, scale: Gaussian) -> Array:
    """The mean of `−log N(z; m, e^(2v))`, given that of `(z − m)²` and the posterior over `v`."""
    return _HALF_LOG_TAU + scale.mean + squared_distance * scale.precision / 2


def unknowns_cost(u: Unknowns) -> Float[Array, ""]:
    """The divergence of the posterior over the unknowns from their prior."""
    zero = Gaussian(jnp.zeros((), u.b.mean.dtype))
    top = Gaussian(zero.mean + _TOP_SCALE)

    def divergence(z: Gaussian, mean: Gaussian, scale: Gaussian) -> Array:
        if z.log_std is None:
            return zero.mean
        distance = (z.mean - mean.mean) ** 2 + z.variance + mean.variance
        return jnp.sum(surprise(distance, scale) - z.log_std - _HALF_LOG_TAU - 0.5)

    total = divergence(u.A, zero, zero) + divergence(u.B, zero, u.unit_scale[:, None])
    for i, group in enumerate(u.groups):
        total += divergence(group, u.prior_mean[i] if i < 5 else zero, u.prior_scale[i])
    return total + divergence(u.prior_mean, zero, top) + divergence(u.prior_scale, zero, top)


def rows_a_chunk(u: Unknowns) -> int:
    """How many samples may go through the network at once, each with its Jacobian."""
    (k, n_hidden), d = u.A.mean.shape, u.B.mean.shape[1]
    return chunk_rows(1024, 4 * k * (n_hidden + d))


def sample_costs(
    u: Unknowns,
    sources: Sources,
    x: Float[Array, "d n"],
    mask: Bool[Array, "d n"] | None,
    resolution: float = 0.0,
) -> Float[Array, " n"]:
    """Each sample's share of the cost. `resolution` is a variance that each entry is known to."""
    mean, variance = output_moments(u, sources)
    distance = observed(x - mean, mask) ** 2 + variance + resolution
    fit = observed(surprise(distance, u.noise_scale[:, None]), mask).sum(axis=0)
    return fit + source_costs(u, sources).sum(axis=0) - sources.entropy


def source_costs(u: Unknowns, sources: Sources) -> Float[Array, "k n"]:
    """`Σ r (C + log r − E log π)` over each mixture's components, at the best `r`."""
    centre, logit = u.source_mean[..., None], u.source_logit
    distance = (sources.mean[:, None] - centre.mean) ** 2 + sources.variance[:, None]
    costs = surprise(distance + centre.variance, u.source_scale[..., None])
    if costs.shape[1] == 1:
        return costs[:, 0]
    # Jensen's bound on the mean of the log of the softmax's denominator.
    log_share = logit.mean - jax.nn.logsumexp(logit.mean + logit.variance / 2, 1, keepdims=True)
    return -jax.nn.logsumexp(log_share[..., None] - costs, axis=1)


class Hidden(NamedTuple):
    """The hidden units' moments. Each unit is split into a line in its input, and the rest."""

    mean: Float[Array, "h n"]
    slope: Float[Array, "h n"]
    shared: Float[Array, "h k n"]
    """A root of the covariance that the sources cause, through the lines."""
    own: Float[Array, "h n"]
    """The variance that each unit has alone: from its weights, and from its curvature."""
    variance: Float[Array, "h n"]


def hidden_moments(u: Unknowns, sources: Sources) -> Hidden:
    """By Gauss-Hermite quadrature (Honkela and Valpola 2005).

    That paper puts all of a unit's variance into its slope. A good optimiser then makes curvatures
    cancel as only slopes can, and the cost falls hundreds of nats below the true bound.
    """
    A, activation = u.A.mean.T, ACTIVATIONS[u.activation]
    drive = matmul(A, sources.mean) + u.a.mean[:, None]
    from_weights = matmul(u.A.variance.T, sources.mean**2 + sources.variance)
    from_weights += u.a.variance[:, None]
    from_sources = mix(A, sources.root)
    variance = from_weights + jnp.sum(from_sources**2, axis=1)
    spread, middle = jnp.sqrt(variance + _LEAST_VARIANCE), activation(drive)
    rises = [(node, share, activation(drive + node * spread) - middle) for node, share in _NODES]
    lift = sum(share * rise for _, share, rise in rises)
    slope = sum(share * node * rise for node, share, rise in rises) / spread
    curved = (
        sum(share * (rise - node * spread * slope) ** 2 for node, share, rise in rises) - lift**2
    )
    own = slope**2 * from_weights + curved
    return Hidden(
        middle + lift, slope, slope[:, None] * from_sources, own, slope**2 * variance + curved
    )


def output_moments(
    u: Unknowns, sources: Sources
) -> tuple[Float[Array, "d n"], Float[Array, "d n"]]:
    """The mean and variance of the network's outputs, before the noise."""
    h, B = hidden_moments(u, sources), u.B.mean.T
    carried = mix(B, h.shared)
    variance = jnp.sum(carried**2, axis=1) + matmul(B**2, h.own) + u.b.variance[:, None]
    variance += matmul(u.B.variance.T, h.mean**2 + h.variance)
    return matmul(B, h.mean) + u.b.mean[:, None], variance
