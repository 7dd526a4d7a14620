"""LOCOCODE as its paper describes it, for comparison."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxcode import losses
from jaxcode.core import arguments, checks
from jaxcode.core.batches import Data, draw_rows
from jaxcode.core.linalg import divide, matmul
from jaxcode.core.method import Learner, Method, Review, Seed
from jaxcode.core.status import Status
from jaxcode.core.trees import is_traced
from jaxcode.lococode.network import Layers, Network
from jaxcode.lococode.surgery import without_idle

_GAIN = 1.4
_LARGEST_WEIGHT = 30.0
# Noise may reach past the outputs' range, but not this far.
_LARGEST_ENTRY = 2.5
_MEMORY = 0.85
_FLOOR = 1e-10


class PublishedLococode(Method):
    """The paper's procedure: a step a sample, with the flatness gradient rescaled to the error's.

    As there, the data is not rescaled: targets are 1.4 times the inputs, and outputs lie within
    ±1. A step of `fit` is an epoch.

    Args:
        n_components: the number of hidden units.
        tolerated_error: E_tol, in the paper's units: 1.96 times the mean of `‖x − x̂‖²`.
        weight_step: Δλ, by which the flatness term's weight changes after each epoch.
    """

    n_components: int = eqx.field(static=True)
    tolerated_error: Float[Array, ""]
    weight_step: Float[Array, ""]

    def __init__(
        self, n_components: int, tolerated_error: ArrayLike = 0.16, weight_step: ArrayLike = 0.001
    ):
        self.n_components = arguments.count(n_components, "n_components")
        self.tolerated_error = arguments.setting(tolerated_error, "tolerated_error")
        self.weight_step = arguments.setting(weight_step, "weight_step")

    def _check(self, data: Data, init: Any, origin: Array | None) -> None:
        checks.no_mask(data.mask, self)
        if not is_traced(data.X) and (size := float(abs(data.X).max())) > _LARGEST_ENTRY:
            raise ValueError(
                f"The largest entry of X has size {size:.3g}, and PublishedLococode cannot output "
                "more than 0.7; rescale X, or use Lococode."
            )
        if init is not None:
            raise ValueError("PublishedLococode starts as the paper does; leave out init.")

    def _reads_files(self, shape: tuple[int, ...]) -> bool:
        return False

    def _learner(self, data: Data, batch_size: int | None) -> Learner:
        if batch_size not in (None, 1):
            raise ValueError("PublishedLococode takes a step a sample; leave out batch_size.")
        return _Epochs(self)


class _State(NamedTuple):
    layers: Layers
    weight: Float[Array, ""]
    """λ."""
    error: Float[Array, ""]
    average: Float[Array, ""]
    flatness: Float[Array, ""]
    network: Network


def _halved(layers: Layers) -> Layers:
    """The paper's output, `2 sigmoid(a) − 1`, is `tanh(a / 2)`."""
    return layers._replace(decoder=layers.decoder / 2, decoder_bias=layers.decoder_bias / 2)


def _forward(layers: Layers, x: Array) -> tuple[Array, Array]:
    W, b, V, c = _halved(layers)
    h = jax.nn.sigmoid(matmul(x, W.T) + b[None])
    return h, jnp.tanh(matmul(h, V) + c[None])


def _half_error(layers: Layers, x: Array) -> Array:
    return losses.reconstruction(_GAIN * x, _forward(layers, x)[1])


def _flatness(layers: Layers, x: Array) -> Array:
    return losses.flatness(x, _halved(layers), floor=_FLOOR)


class _Epochs(Learner):
    """A plateau is a tolerable error, with a flatness that has stopped moving."""

    method: PublishedLococode

    success: ClassVar[Status] = Status.plateau

    @property
    def defaults(self) -> tuple[float, int]:
        return 1e-4, 5000

    @property
    def period(self) -> int:
        return 20

    def start(self, data: Data, init: Any, seed: Seed) -> _State:
        network = Network.for_data(data, self.method.n_components, seed.key)
        zero, zeros = 0 * network.scale, 0 * network.mean
        layers = Layers.random(self.method.n_components, zeros, -1, seed.key)
        network = dataclasses.replace(
            network,
            mean=zeros,
            centre=zeros,
            scale=zero + 1,
            reach=zeros + 1 / _GAIN,
            target_error=self.method.tolerated_error / _GAIN**2,
        )
        error = 2 * _half_error(layers, data.X[:2048])
        return _State(layers, zero, error, error, zero, network)

    def step(self, state: _State, data: Data, key: PRNGKeyArray) -> tuple[_State, Array]:
        def learn(layers: Layers, row: Array) -> tuple[Layers, Array]:
            x = data.X[row][None]
            half, slope = jax.value_and_grad(_half_error)(layers, x)
            flattening = jax.grad(_flatness)(layers, x)
            size = state.weight * divide(optax.tree.norm(slope), optax.tree.norm(flattening))
            moved = jax.tree.map(lambda w, e, b: w - e - size * b, layers, slope, flattening)
            return optax.tree.clip(moved, -_LARGEST_WEIGHT, _LARGEST_WEIGHT), 2 * half

        n, (draw_key, order_key) = len(data.X), jax.random.split(key)
        rows = jnp.arange(n) if data.weights is None else draw_rows(data.weights, n, n, draw_key)
        layers, errors = jax.lax.scan(learn, state.layers, jax.random.permutation(order_key, rows))
        error, weight, change = errors.mean(), state.weight, self.method.weight_step
        weight = jnp.select(
            [(error < self.method.tolerated_error) | (error < state.error), error < state.average],
            [weight + change, jnp.maximum(weight - change, 0)],
            0.9 * weight,
        )
        average = _MEMORY * state.average + (1 - _MEMORY) * error
        state = state._replace(layers=layers, weight=weight, error=error, average=average)
        return state, error / (2 * _GAIN**2)

    def review(self, state: _State, data: Data, tol: Array) -> Review:
        flatness = _flatness(state.layers, data.X)
        still = jnp.abs(flatness - state.flatness) < tol * jnp.abs(flatness)
        converged = still & (state.average < self.method.tolerated_error)
        state = state._replace(flatness=flatness, network=_pruned(state, data))
        return Review(state, state.error, converged)

    def model(self, state: _State) -> Network:
        return state.network


def _pruned(state: _State, data: Data) -> Network:
    """The network in the data's units, less the units that do nothing."""
    W, b, V, c = _halved(state.layers)
    whole = dataclasses.replace(state.network, active=jnp.ones_like(state.network.active))
    network = without_idle(whole.with_layers(Layers(W, b, V / _GAIN, c / _GAIN)), data)
    # Zero for the means keeps each unit's sign, which the flatness term has chosen.
    return network.ordered(0 * b, network.hidden(data.X).var(axis=0))
