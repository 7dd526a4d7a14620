"""LOCOCODE (Hochreiter and Schmidhuber 1999): an autoencoder that seeks a flat minimum."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxcode.core import arguments
from jaxcode.core.batches import Data
from jaxcode.core.linalg import divide
from jaxcode.core.method import Learner, Seed
from jaxcode.lococode.autoencoder import Autoencoder, Training, batch_rows, inputs_of, log_error
from jaxcode.lococode.network import Network
from jaxcode.lococode.pruning import LEAST_PRESSURE, SEARCH_SLACK, Pruning
from jaxcode.lococode.tolerance import tolerated_error

_RAMP_STEPS = 3000
# The flatness term's weight in the criterion, and the most that training gives it.
_PRESSURE = 1.4
_FEEDBACK = 0.02
_AIM, _EASED = 0.97, 0.25


class Lococode(Autoencoder):
    """Minimise `log(error) + pressure · flatness`, while the error stays within a target.

    The flatness term, `losses.stabilised_flatness`, makes the code sparse and prices each unit.
    Units that are not worth their price are removed, and `model.active` marks the rest.

    Args:
        n_components: the number of hidden units to start from.
        target_error: the mean of `‖x − x̂‖²` to tolerate. By default it is set from the data.
        starts: how many networks to train for each of `fit`'s restarts.
        optimizer: any optax optimiser; by default, Adam.
    """

    target_error: Float[Array, ""] | None
    starts: int = eqx.field(static=True)

    def __init__(
        self,
        n_components: int,
        *,
        target_error: ArrayLike | None = None,
        starts: int = 4,
        optimizer: optax.GradientTransformation | None = None,
    ):
        super().__init__(n_components, optimizer=optimizer)
        self.target_error = (
            None
            if target_error is None
            else arguments.setting(target_error, "target_error", positive=True)
        )
        self.starts = arguments.count(starts, "starts")

    def _learner(self, data: Data, batch_size: int | None) -> Learner:
        return Pruning(
            self, batch_rows(data, batch_size), self.starts, self.target_error is not None
        )

    def _start(self, data: Data, init: Any, seed: Seed) -> Training:
        training, target = super()._start(data, init, seed), self.target_error
        if target is None:
            target = tolerated_error(data, self.n_components, seed.shared_key)
        return training._replace(network=dataclasses.replace(training.network, target_error=target))

    def _cost(self, network: Network, inputs: Data, pressure: Array | float) -> Array:
        d = inputs.X.shape[1]
        flatness = network.flatness(inputs) / _n_weights(d)
        return log_error(network.error(inputs), d) + pressure * flatness

    def _evaluate(self, learned: Training, batch: Data) -> Array:
        """The one criterion by which removals and restarts are judged."""
        return self._cost(learned.network, inputs_of(learned.network, batch), _PRESSURE)

    def _update(
        self, learned: Training, batch: Data, rate: Array | None, key: PRNGKeyArray
    ) -> tuple[Training, Array]:
        network, d = learned.network, batch.X.shape[1]
        inputs = inputs_of(network, batch)
        error, variance = network.error(inputs), network.scale**2
        # The pressure rises while the error is below its target, and gives way above it.
        target = jnp.where(
            learned.easing, network.target_error, SEARCH_SLACK * network.target_error
        )
        slack = jnp.clip(_AIM - divide(variance * error, target), -1, 1)
        most = _PRESSURE * jnp.minimum(learned.age / _RAMP_STEPS, 1)
        most = jnp.where(learned.easing, _EASED * most, most)
        pressure = jnp.maximum(learned.pressure * jnp.exp(_FEEDBACK * slack), LEAST_PRESSURE)
        # This weight gives the model's own loss the same stationary points as the cost.
        weight = variance * jnp.exp(log_error(error, d)) * learned.pressure / (2 * _n_weights(d))
        weight = network.flatness_weight + (weight - network.flatness_weight) / 100
        moved = self._descend(learned, inputs, rate)
        moved = moved._replace(
            network=dataclasses.replace(moved.network, flatness_weight=weight),
            pressure=jnp.minimum(pressure, most),
        )
        return moved, variance * error / 2 + weight * network.flatness(inputs)


def _n_weights(d: int) -> int:
    """As `losses.stabilised_flatness` counts them."""
    return 2 * d * (d + 1)
