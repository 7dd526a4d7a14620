"""Changes to a network's units that descent cannot make."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcode.core.batches import Data
from jaxcode.core.linalg import divide, invert_stack, matmul, row_dot, unit_rows
from jaxcode.core.trees import take
from jaxcode.lococode.network import Network

# A unit that moves the output by less than this share of the error is idle.
_IDLE = 1e-3
_WIDEST_DRIVE = 4.0


def _code_moments(network: Network, inputs: Data) -> tuple[Float[Array, " k"], Float[Array, "k k"]]:
    codes = inputs._replace(X=network.hidden(inputs.X))
    means = codes.column_means()
    return means[0], matmul((codes.X - means).T * inputs.shares[None], codes.X - means)


def _with_decoder(network: Network, active: Array, decoder: Array, means: Array) -> Network:
    """The network with other outgoing weights, and the same mean drive to its outputs."""
    decoder = jnp.where(active[:, None], decoder, 0)
    bias = network.decoder_bias + matmul(means, network.decoder - decoder)
    return dataclasses.replace(network, decoder=decoder, decoder_bias=bias, active=active).project()


def without_idle(network: Network, inputs: Data) -> Network:
    """The network less the units that do nothing."""
    means, covariance = _code_moments(network, inputs)
    effect = jnp.diag(covariance) * row_dot(network.decoder, network.decoder)[:, 0]
    busy = network.active & (effect > _IDLE * network.error(inputs))
    return _with_decoder(network, busy, network.decoder, means)


def without_weakest(network: Network, inputs: Data, candidates: Bool[Array, " k"]) -> Network:
    """The network less the candidate that the other units can best stand in for.

    They take over its outgoing weights by least squares, which merges a unit with its twin.
    """
    means, covariance = _code_moments(network, inputs)
    ridge = jnp.where(jnp.diag(covariance) > 0, 1e-4 * jnp.diag(covariance), 1)
    precision = invert_stack((covariance + jnp.diag(ridge))[..., None], ridge.min())[0][..., 0]
    missed = row_dot(network.decoder, network.decoder)[:, 0] / jnp.diag(precision)
    weakest = jnp.argmin(jnp.where(candidates, missed, jnp.inf))
    shares = -precision[weakest] / precision[weakest, weakest]
    decoder = network.decoder + shares[:, None] * network.decoder[weakest][None]
    return _with_decoder(network, network.active.at[weakest].set(False), decoder, means)


def with_new_unit(network: Network, inputs: Data) -> Network:
    """The network with a removed unit back, aimed at the worst residual."""
    residuals = inputs.X - network.outputs(network.hidden(inputs.X))
    worst = jnp.argmax(jnp.where(inputs.shares > 0, row_dot(residuals, residuals)[:, 0], -1))
    direction, unit = unit_rows(take(residuals, worst[None])[0]), jnp.argmin(network.active)
    return dataclasses.replace(
        network,
        encoder=network.encoder.at[unit].set(direction),
        encoder_bias=network.encoder_bias.at[unit].set(-1),
        decoder=network.decoder.at[unit].set(direction / 10),
        active=network.active.at[unit].set(True),
    )


def softened(network: Network, inputs: Data) -> Network:
    """The network with its saturated units turned down, so that their mistakes have a gradient."""
    drives = inputs._replace(X=matmul(inputs.X, network.encoder.T))
    spread = jnp.sqrt(drives._replace(X=drives.X**2).column_means()[0])
    share = jnp.minimum(divide(_WIDEST_DRIVE, spread, 1), 1)
    return dataclasses.replace(
        network, encoder=share[:, None] * network.encoder, encoder_bias=share * network.encoder_bias
    )
