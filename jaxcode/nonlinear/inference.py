"""The posterior over new rows' sources, by damped natural gradient steps on each row's cost."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxcode.core.batches import Data, observed
from jaxcode.core.chunks import join_under_vmap, map_rows
from jaxcode.core.linalg import cholesky_stack, epsilon, invert_stack, matmul, stack_product
from jaxcode.losses.ensemble import Sources, Unknowns, output_moments, rows_a_chunk
from jaxcode.nonlinear.beliefs import pack_root, row_costs, unpack

_ANCHORS = 512
# Little noise makes narrow, winding valleys, so the search begins as if there were more.
# Each attempt has its own floors under the noise.
_NOISE_FLOORS = (0.5, 0.1, 0), (0, 0, 0), (1, 0.3, 0), (0.2, 0.05, 0), (0.5, 0.2, 0)


class _Trial(NamedTuple):
    sources: Sources
    costs: Float[Array, " n"]
    slopes: Sources
    """The gradient, without the entropy's."""


def prior_moments(u: Unknowns) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
    """The mean and the standard deviation of each source."""
    shares, centres = jax.nn.softmax(u.source_logit.mean), u.source_mean.mean
    mean = jnp.sum(shares * centres, axis=1, keepdims=True)
    variance = jnp.sum(shares * ((centres - mean) ** 2 + 1 / u.source_scale.precision), axis=1)
    return mean[:, 0], jnp.sqrt(variance)


def around(means: Float[Array, "k n"], spread: Float[Array, " k"]) -> Sources:
    """Sources with the same spread about each mean."""
    return Sources(means, jnp.broadcast_to(jnp.diag(spread)[..., None], (len(means), *means.shape)))


def _nearest_anchor(u: Unknowns, rows: Data, attempt: Array) -> Sources:
    """For each row, the best of some fixed draws from the prior: a curved model has many optima."""
    mean, spread = prior_moments(u)
    draws = jax.random.normal(jax.random.key(attempt), (len(mean), _ANCHORS), jnp.float32)
    # Some are drawn wider, so that the tails have anchors too.
    draws = draws.astype(mean.dtype) * jnp.linspace(0.7, 2, _ANCHORS, dtype=mean.dtype)[None]
    anchors = mean[:, None] + spread[:, None] * draws
    outputs, _ = output_moments(u, around(anchors, spread / 30))
    precision = observed(jnp.broadcast_to(u.noise_scale.precision, rows.X.shape), rows.mask)
    misfit = matmul(precision, outputs**2) / 2 - matmul(precision * observed(*rows[:2]), outputs)
    misfit += jnp.sum(draws**2, axis=0, keepdims=True) / 2
    return around(anchors[:, jnp.argmin(misfit, axis=1)], spread / 30)


def settle(u: Unknowns, rows: Data, factorial: bool, *, hurried: bool = False) -> Sources:
    """The sources that minimise each standardised row's cost. Not differentiable.

    A row that the noise cannot explain tries again from elsewhere, unless `hurried`.
    """
    u, rows = jax.lax.stop_gradient((u, rows))
    schedules = jnp.log(jnp.array(_NOISE_FLOORS[: 1 if hurried else None], rows.X.dtype))
    steps = jnp.array([5, 5, 10 if hurried else 100], jnp.int32)

    def under(floor: Array) -> Unknowns:
        return eqx.tree_at(lambda u: u.noise_scale.mean, u, jnp.maximum(u.noise_scale.mean, floor))

    def attempt(carry: tuple[Sources, Array, Array, Array]) -> tuple[Sources, Array, Array, Array]:
        best, least, wanted, number = carry

        def stage(sources: Sources, setting: tuple[Array, Array]) -> tuple[Sources, Array]:
            return _descend(under(setting[0]), sources, rows, wanted, factorial, setting[1])

        start = _nearest_anchor(under(schedules[number, 0]), rows, number)
        found, costs = jax.lax.scan(stage, start, (schedules[number], steps))
        better = wanted & ((costs[-1] < least) | (number == 0))
        best = _where_rows(better, found, best)
        return best, jnp.where(better, costs[-1], least), _misfits(u, best, rows), number + 1

    zeros = jnp.zeros((len(u.A.mean), len(rows.X)), rows.X.dtype)
    first = around(zeros, zeros[:, 0]), zeros[0], zeros[0] == 0, jnp.int32(0)
    return jax.lax.while_loop(lambda c: c[2].any() & (c[3] < len(schedules)), attempt, first)[0]


def _misfits(u: Unknowns, sources: Sources, rows: Data) -> Bool[Array, " n"]:
    """The rows whose residuals are far too large to be noise."""
    mean, _ = output_moments(u, sources)
    squares = observed((rows.X - mean.T) ** 2 * u.noise_scale.precision[None], rows.mask)
    seen = observed(jnp.ones_like(rows.X), rows.mask).sum(axis=1)
    return squares.sum(axis=1) > seen + 5 * jnp.sqrt(2 * seen)


def _where_rows(chosen: Bool[Array, " n"], new: Any, old: Any) -> Any:
    """`jnp.where` over two trees, with the rows on the last axis."""
    return jax.tree.map(lambda a, b: jnp.where(jnp.broadcast_to(chosen, a.shape), a, b), new, old)


def _descend(
    u: Unknowns, start: Sources, rows: Data, wanted: Array, factorial: bool, most_steps: Array
) -> tuple[Sources, Float[Array, " n"]]:
    """The nearest optimum of the `wanted` rows, and its cost."""
    identity = jnp.eye(len(u.A.mean), dtype=rows.X.dtype)[..., None]
    tiny = epsilon(rows.X) ** 0.75

    def measure(sources: Sources) -> _Trial:
        def energy(sources: Sources) -> tuple[Array, Array]:
            costs = row_costs(u, sources, rows)
            return jnp.sum(costs + sources.entropy), costs

        slopes, costs = jax.grad(energy, has_aux=True)(sources)
        return _Trial(sources, costs, slopes)

    def step(carry: tuple[_Trial, Array, Array, Array]) -> tuple[_Trial, Array, Array, Array]:
        now, pace, going, count = carry
        mean, root = now.sources
        # Relative to the current covariance, the best precision is `rootᵀ ∂C/∂root`.
        precision = stack_product(root.swapaxes(0, 1), now.slopes.root)
        change = pace[None, None] * ((precision + precision.swapaxes(0, 1)) / 2 - identity)
        covariance = invert_stack(identity + change, -jnp.inf)[0]
        pull = pace[None, None] * stack_product(root.swapaxes(0, 1), now.slopes.mean[:, None])
        move = stack_product(root, stack_product(covariance, pull))[:, 0]
        if factorial:
            change, covariance = identity * change, identity / (1 + identity * change)
        new = measure(Sources(mean - move, stack_product(root, cholesky_stack(covariance))))
        better = going & (new.costs <= now.costs + 16 * epsilon(pace) * (10 + jnp.abs(now.costs)))
        now = _where_rows(better, new, now)
        going &= jnp.sum(pull**2, axis=(0, 1)) + jnp.sum(change**2, axis=(0, 1)) > tiny
        return now, jnp.where(better, jnp.minimum(1.25 * pace, 1), pace / 3), going, count + 1

    carry = measure(start), jnp.ones(len(rows.X), rows.X.dtype), wanted, jnp.int32(0)
    return jax.lax.while_loop(lambda c: c[2].any() & (c[3] < most_steps), step, carry)[0][:2]


def infer(u: Unknowns, rows: Data, factorial: bool) -> Sources:
    """`settle`, with the implicit gradient of its optimum."""
    return _unpacked(_optimum(u, rows.X, rows.mask, factorial), len(u.A.mean))


def _unpacked(free: Float[Array, "p n"], k: int) -> Sources:
    return Sources(free[:k], unpack(free[k:], k))


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _optimum(u: Unknowns, X: Array, mask: Array | None, factorial: bool) -> Float[Array, "p n"]:
    def part(u: Unknowns, rows: Data) -> Float[Array, "n p"]:
        mean, root = settle(u, rows, factorial)
        return jnp.vstack([mean, pack_root(root, factorial)]).T

    chunk = rows_a_chunk(u)
    solve = join_under_vmap(lambda rows, u: map_rows(Partial(part, u), rows, chunk=chunk))
    return solve(Data(X, mask), u).T


@_optimum.defjvp
def _optimum_jvp(factorial: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    u, X, mask = primals
    free = _optimum(u, X, mask, factorial)

    def slopes(free: Array, u: Unknowns, X: Array) -> Array:
        def total(free: Array) -> Array:
            return row_costs(u, _unpacked(free, len(u.A.mean)), Data(X, mask)).sum()

        return jax.grad(total)(free)

    def hessian_row(unit: Array) -> Array:
        direction = jnp.broadcast_to(unit[:, None], free.shape)
        return jax.jvp(lambda free: slopes(free, u, X), (free,), (direction,))[1]

    hessians = jax.lax.map(hessian_row, jnp.eye(len(free), dtype=free.dtype))
    inverses = invert_stack(hessians, epsilon(free))[0]
    pushed = jax.jvp(partial(slopes, free), (u, X), tangents[:2])[1]
    return free, -jnp.sum(inverses * pushed[None], axis=1)
