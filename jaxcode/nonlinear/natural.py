"""An approximate inverse Hessian: natural gradients, and Gauss-Newton for the layers."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode.core.batches import Data
from jaxcode.core.linalg import divide, matmul, stack_product
from jaxcode.losses.ensemble import Gaussian, Sources, Unknowns, hidden_moments
from jaxcode.nonlinear.beliefs import Beliefs, count, pack, spread_out


class _Kronecker(NamedTuple):
    """The inverse of a sum of two Kronecker products, in the axes that make it diagonal."""

    left: Float[Array, "r r"]
    right: Float[Array, "c c"] | None
    inverse: Float[Array, "r c"]

    def solve(self, weights: Array, bias: Array) -> tuple[Array, Array]:
        inner = matmul(self.left.T, jnp.vstack([weights, bias]))
        inner = self.inverse * (inner if self.right is None else matmul(inner, self.right))
        move = matmul(self.left, inner if self.right is None else matmul(inner, self.right.T))
        return move[:-1], move[-1]


class Metric(NamedTuple):
    """What changes slowly in the Hessian, and where it was measured."""

    layers: tuple[_Kronecker, _Kronecker]
    at: Beliefs


def _second_moment(mean: Array, variance: Array, counts: Array) -> Array:
    """The sum over samples of `vvᵀ`, for a layer's input `v` with a one appended."""
    mean = jnp.pad(mean, ((0, 1), (0, 0)), constant_values=1)
    return matmul(mean * counts[None], mean.T) + jnp.diag(jnp.pad(matmul(variance, counts), (0, 1)))


def layer_metrics(
    u: Unknowns, sources: Sources, data: Data, n_samples: Array
) -> tuple[_Kronecker, _Kronecker]:
    """The inverse Gauss-Newton matrix of each layer, factored into its inputs and outputs."""
    h, counts = hidden_moments(u, sources), n_samples * data.shares
    seen = 1 if data.mask is None else matmul(data.shares, data.mask.astype(counts.dtype))
    precision = u.noise_scale.precision * seen

    slopes = matmul(h.slope * data.shares[None], h.slope.T)
    outputs = matmul(u.B.mean * precision[None], u.B.mean.T)
    units, right = jnp.linalg.eigh(slopes * (outputs + jnp.diag(matmul(u.B.variance, precision))))
    inputs, left = jnp.linalg.eigh(_second_moment(sources.mean, sources.variance, counts))
    curvature = inputs.clip(0)[:, None] * (units.clip(0) + 1e-4 * units[-1])[None]
    first = _Kronecker(left, right, 1 / (curvature + 1))

    prior = jax.lax.rsqrt(jnp.append(u.unit_scale.precision, u.prior_scale[1].precision))
    moment = _second_moment(h.mean, h.own, counts)
    sizes, left = jnp.linalg.eigh(prior[:, None] * moment * prior[None])
    curvature = (sizes.clip(0) + 1e-6 * sizes[-1])[:, None] * precision[None]
    return first, _Kronecker(prior[:, None] * left, None, 1 / (curvature + 1))


def measure(beliefs: Beliefs, data: Data) -> Metric:
    """The metric at these beliefs."""
    return Metric(layer_metrics(beliefs.unknowns, beliefs.sources, data, count(data)), beliefs)


def for_unknowns(
    layers: tuple[_Kronecker, _Kronecker], at: Unknowns, g: Unknowns, n: Array
) -> Unknowns:
    """The natural form of `g`, a gradient of the cost a sample."""

    def natural(here: Gaussian, slope: Gaussian) -> Gaussian:
        if slope.log_std is None:
            return Gaussian(0 * slope.mean)
        return Gaussian(n * jnp.minimum(here.variance, 1) * slope.mean, n * slope.log_std / 2)

    move: Unknowns = jax.tree.map(natural, at, g, is_leaf=lambda x: isinstance(x, Gaussian))
    means = (
        *layers[0].solve(n * g.A.mean, n * g.a.mean),
        *layers[1].solve(n * g.B.mean, n * g.b.mean),
    )
    return eqx.tree_at(lambda u: (u.A.mean, u.a.mean, u.B.mean, u.b.mean), move, means)


def precondition(metric: Metric, gradient: Beliefs, data: Data) -> Beliefs:
    """The natural form of a gradient of the cost a sample, in the unknowns and the sources."""
    at = metric.at
    k, root, per_row = len(at.means), at.sources.root, divide(1, data.shares)[None]
    factorial, upper = len(at.packed) == k, root.swapaxes(0, 1)
    means = stack_product(root, stack_product(upper, gradient.means[:, None]))[:, 0] * per_row
    diagonal = jnp.ones_like(at.packed).at[:k].set(jnp.exp(at.packed[:k]))
    relative = pack(stack_product(upper, spread_out(gradient.packed / diagonal, k)), factorial)
    relative = spread_out(relative.at[:k].multiply(0.5), k)
    packed = pack(stack_product(root, relative), factorial) / diagonal * per_row
    return Beliefs(
        for_unknowns(metric.layers, at.unknowns, gradient.unknowns, count(data)), means, packed
    )
