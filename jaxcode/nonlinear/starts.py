"""Where each stage of a fit begins: at PCA, and then at ICA."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxcode.core.batches import Data, observed
from jaxcode.core.linalg import cholesky_stack, divide, matmul, mix, stack_product, unit_rows
from jaxcode.core.spectrum import leading_directions
from jaxcode.ica import sources as ica
from jaxcode.ica.fastica import leap
from jaxcode.losses.ensemble import Gaussian, Unknowns
from jaxcode.nonlinear.beliefs import USED, Beliefs, count, informed_share, pack_root
from jaxcode.nonlinear.inference import around

# First log standard deviations of the posterior. The weights' are held for a while, so are least.
_WEIGHT_DOUBT, _SURE, _VAGUE = -6.0, -4.0, -2.0
_ICA_STEPS = 100
# The sources' first spread, at which weights of the prior's size just bend the units.
_SPREAD = 0.5


def _about(mean: Array, log_std: float = _SURE) -> Gaussian:
    return Gaussian(mean, jnp.full_like(mean, log_std))


def linear_start(
    data: Data,
    shape: tuple[int, int, int],
    live: Bool[Array, "k 1"],
    activation: str,
    emphasis: Float[Array, " d"],
    components: Float[Array, "k d"] | None,
    factorial: bool,
    key: PRNGKeyArray,
) -> Beliefs:
    """Sources from PCA, or from `components`, and a random network.

    `shape` counts the sources, the hidden units and the Gaussians in a source. PCA sees each
    feature times its `emphasis`. Sources that are not `live` start, and stay, without weights.
    """
    (k, hidden, m), d, dtype = shape, data.X.shape[1], data.X.dtype
    keys, x = jax.random.split(key, 4), observed(data.X, data.mask)
    x, data = x * emphasis[None], data._replace(X=x * emphasis[None])
    directions = leading_directions(data, k, keys[0], centred=False, passes=6)[1]
    if components is not None:
        # The sum puts principal directions in the place of zero or repeated components.
        directions = unit_rows(components * emphasis[None]) + 1e-2 * directions
        directions = jnp.linalg.qr(directions[:d].T)[0].T
        directions = jnp.pad(directions, ((0, k - len(directions)), (0, 0)))
    scores = matmul(x, jnp.where(live, directions, 0).T)
    left = data._replace(X=(x - matmul(scores, directions)) / emphasis[None]).mean_square()
    sizes = jnp.sqrt(matmul(data.shares, scores**2))[None]
    means = _SPREAD * divide(scores, jnp.maximum(sizes, 1e-3)).T.clip(-10, 10)

    def full(shape: int | tuple[int, ...], value: Array | float) -> Array:
        return jnp.full(shape, value, dtype)

    noise, unit, source = jnp.log(left + 1e-2) / 2, -1.0, jnp.log(_SPREAD).astype(dtype)
    mixed = _about if m > 1 else Gaussian
    A = 2.5 * jax.random.normal(keys[1], (k, hidden), dtype) / jnp.sqrt(live.sum(dtype=dtype))
    unknowns = Unknowns(
        A=_about(jnp.where(live, A, 0), _WEIGHT_DOUBT),
        a=_about(jax.random.normal(keys[2], (hidden,), dtype) / 2, _WEIGHT_DOUBT),
        B=_about(jax.random.normal(keys[3], (hidden, d), dtype) / 100, _WEIGHT_DOUBT),
        b=_about(full(d, 0), _WEIGHT_DOUBT),
        unit_scale=_about(full(hidden, unit), _VAGUE),
        noise_scale=_about(full(d, noise)),
        source_scale=_about(full((k, m), source)),
        source_mean=mixed(full((k, m), 0)),
        source_logit=mixed(full((k, m), 0)),
        prior_mean=_about(
            full(5, 0).at[2:].set(jnp.stack([full((), unit), noise, source])), _VAGUE
        ),
        prior_scale=_about(full(7, -0.5), _VAGUE),
        activation=activation,
    )
    root = around(means, full(k, _SPREAD / 20)).root
    return Beliefs(unknowns, means, pack_root(root, factorial))


def independent_start(beliefs: Beliefs, data: Data) -> Beliefs:
    """The sources turned by FastICA, with the inverse folded into the network, and mixtures."""
    u, (means, root), k = beliefs.unknowns, beliefs.sources, len(beliefs.means)
    centre = matmul(means, data.shares)
    means -= centre[:, None]
    # With its posterior variance counted, an unused source stays near zero, and out of the turn.
    sizes = jnp.sqrt(matmul(means**2 + beliefs.sources.variance, data.shares))[:, None]
    used = informed_share(beliefs.sources, data.shares) > USED
    standard = jnp.where(used[:, None], means / sizes, 0)
    moment = matmul(standard * data.shares[None], standard.T) + jnp.diag(~used).astype(means.dtype)
    variances, axes = jnp.linalg.eigh(moment)
    whitener = matmul(axes * jax.lax.rsqrt(variances.clip(1e-4))[None], axes.T)
    white = Data(matmul(whitener, standard).T, None, data.weights)

    def unmix(_: Array, W: Array) -> Array:
        return leap(W, ica.measure(white, W, "logcosh"), 0.02)

    W = jax.lax.fori_loop(0, _ICA_STEPS, unmix, jnp.eye(k, dtype=means.dtype))
    peaked = (ica.measure(white, W, "logcosh").peakedness > 0)[:, None]
    usual = jnp.sqrt(divide(jnp.sum(sizes[:, 0] ** 2, where=used), used.sum(dtype=W.dtype), 1))
    size = jnp.where(used[:, None], usual, sizes)
    turn = size * matmul(W, whitener) / sizes.T
    back = jnp.linalg.inv(turn).T

    turned = mix(turn, root)
    covariances, factorial = stack_product(turned, turned.swapaxes(0, 1)), len(beliefs.packed) == k
    diagonal = jnp.eye(k, dtype=W.dtype)[..., None] * covariances
    root = cholesky_stack(diagonal if factorial else covariances + 1e-5 * diagonal)

    # A peaked source starts as a mixture of widths, and a flat one as a mixture of places.
    ladder = jnp.linspace(-1, 1, u.source_mean.mean.shape[1], dtype=W.dtype)[None]
    guess = -jnp.log(count(data)) / 2
    scale = jnp.log(size) + jnp.where(peaked, 0.6 * ladder - 0.3, -0.6)
    unknowns = dataclasses.replace(
        u,
        A=Gaussian(matmul(back, u.A.mean), jnp.log(matmul(back**2, u.A.variance)) / 2),
        a=Gaussian(u.a.mean + matmul(centre, u.A.mean), u.a.log_std),
        source_scale=Gaussian(scale, 0 * scale + guess),
        source_mean=Gaussian(jnp.where(peaked, 0, size * ladder), scale + guess),
        source_logit=Gaussian(0 * scale, 0 * scale + guess),
        prior_scale=Gaussian(u.prior_scale.mean.at[4:].set(0), u.prior_scale.log_std),
    )
    return Beliefs(unknowns, matmul(turn, means), pack_root(root, factorial))
