"""Plain backpropagation: the baseline, and what `Lococode` builds on."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxcode.core import arguments, checks, gradient, offsets
from jaxcode.core.batches import Data
from jaxcode.core.method import Learner, OnlineMethod, Seed
from jaxcode.core.minibatch import Minibatch
from jaxcode.lococode.network import Layers, Network

_BATCH_ROWS = 64
_ADAM = optax.adam(0.03, b2=0.99)
# Squared errors well under this, an entry, in the network's own units, count as none.
_NEGLIGIBLE = 0.02


class Training(NamedTuple):
    """A network, and what its next step needs."""

    network: Network
    optimizer: Any
    activity: Float[Array, "2 k"]
    """Running means of each code and of its square."""
    pressure: Float[Array, ""]
    """The flatness term's weight against the log of the error."""
    age: Float[Array, ""]
    easing: Bool[Array, ""]
    """Whether the error must now come within its target."""


def log_error(error: Array, d: int) -> Array:
    """What optimisers see of the error, so that they need no unit."""
    return jnp.log(error + _NEGLIGIBLE * d)


def inputs_of(network: Network, rows: Data) -> Data:
    """The learner's rows, in the network's own units."""
    return rows._replace(X=network.inputs(rows.X - network.mean[None]))


class Autoencoder(OnlineMethod):
    """Minimise the mean of `½‖x − x̂‖²` for a network with one layer of logistic units.

    Args:
        n_components: the number of hidden units.
        optimizer: any optax optimiser; by default, Adam.
    """

    n_components: int = eqx.field(static=True)
    optimizer: optax.GradientTransformation | None = eqx.field(static=True)

    def __init__(self, n_components: int, *, optimizer: optax.GradientTransformation | None = None):
        self.n_components = arguments.count(n_components, "n_components")
        self.optimizer = arguments.optimizer(optimizer)

    def _origin(self, data: Data) -> Array:
        return offsets.typical_row(data)

    def _reads_files(self, shape: tuple[int, ...]) -> bool:
        return shape[0] > 4 * _BATCH_ROWS

    def _check(self, data: Data, init: Any, origin: Array | None) -> Any:
        checks.no_mask(data.mask, self)
        if init is None:
            return None
        components = checks.components(init, (self.n_components, data.X.shape[1]))
        return init.unshifted(origin) if isinstance(init, Network) else components

    def _learner(self, data: Data, batch_size: int | None) -> Learner:
        size = batch_rows(data, batch_size)
        return Minibatch(self, size, tol=1e-3, is_default_size=batch_size is None)

    def _start(self, data: Data, init: Any, seed: Seed) -> Training:
        network = Network.for_data(data, self.n_components, seed.key)
        zero = 0 * network.scale
        if isinstance(init, Network):
            network = dataclasses.replace(init, flatness_weight=zero, target_error=zero)
        elif init is not None:
            # Each unit starts as a detector of its own component; the noise parts any twins.
            decoder = network.inputs(init) + network.decoder / 10
            network = dataclasses.replace(
                network, encoder=network.encoder + decoder, decoder=decoder
            )
        state = gradient.start_optimizer(self.optimizer or _ADAM, network.layers)
        return Training(
            network,
            state,
            jnp.zeros((2, self.n_components), zero.dtype),
            zero,
            zero,
            jnp.array(True),
        )

    def _cost(self, network: Network, inputs: Data, pressure: Array) -> Array:
        return log_error(network.error(inputs), inputs.X.shape[1])

    def _descend(self, training: Training, inputs: Data, rate: Array | None) -> Training:
        network = training.network

        def cost(layers: Layers) -> Array:
            return self._cost(network.with_layers(layers), inputs, training.pressure)

        # Outside `fit` nothing else shortens the steps.
        rate = 1 / (1 + training.age / 5000) if rate is None else rate
        layers, state, _ = gradient.descend(
            self.optimizer or _ADAM, training.optimizer, network.layers, cost, rate
        )
        codes = network.hidden(inputs.X)
        seen = jnp.sum(inputs.shares[None, :, None] * jnp.stack([codes, codes**2]), axis=1)
        return training._replace(
            network=network.with_layers(layers),
            optimizer=state,
            activity=training.activity + (seen - training.activity) / 100,
            age=training.age + 1,
        )

    def _update(
        self, learned: Training, batch: Data, rate: Array | None, key: PRNGKeyArray
    ) -> tuple[Training, Array]:
        network = learned.network
        inputs = inputs_of(network, batch)
        return self._descend(learned, inputs, rate), network.scale**2 * network.error(inputs) / 2

    def _evaluate(self, learned: Training, batch: Data) -> Array:
        # The constant ends a nearly exact fit, whose error would fall for ever.
        error = learned.network.error(inputs_of(learned.network, batch))
        return error + _NEGLIGIBLE * batch.X.shape[1] / 10

    def _model(self, learned: Training) -> Network:
        return learned.network.ordered(*learned.activity)


def batch_rows(data: Data, batch_size: int | None) -> int | None:
    """The rows in a step, or None for all."""
    size = batch_size or (_BATCH_ROWS if len(data.X) > 4 * _BATCH_ROWS else len(data.X))
    return size if size < len(data.X) else None
