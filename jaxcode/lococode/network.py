"""The autoencoder that every method here learns."""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxcode import losses
from jaxcode.core.batches import Data
from jaxcode.core.centred import CentredModel
from jaxcode.core.linalg import divide, matmul, row_dot
from jaxcode.core.trees import is_traced

# The inputs' root mean square, and the share of the outputs' range that the data fills: for the
# bars, the paper's own proportions.
_SPREAD, _FILL = 0.67, 0.7
# Units that start nearly off are less likely to take on two causes each.
_FIRST_BIAS = -3.0
# The bias of a removed unit, whose activity is then zero to rounding.
_SILENT = -30.0


class Layers(NamedTuple):
    """The weights, as `losses.flatness` takes them."""

    encoder: Float[Array, "k d"]
    encoder_bias: Float[Array, " k"]
    decoder: Float[Array, "k d"]
    decoder_bias: Float[Array, " d"]

    @classmethod
    def random(cls, k: int, like: Float[Array, " d"], bias: float, key: PRNGKeyArray) -> Self:
        """Weights within ±0.1, and one bias for all hidden units."""
        encoder, decoder = jax.random.uniform(key, (2, k, len(like)), like.dtype, -0.1, 0.1)
        return cls(encoder, jnp.full(k, bias, like.dtype), decoder, jnp.zeros_like(like))


class Network(CentredModel):
    """`z = sigmoid(u encoderᵀ + b)` for `u = (x − mean) / scale`, and back through a tanh.

    The output is `u ≈ centre + reach · tanh((z decoder + c) / reach)`.
    """

    encoder: Float[Array, "k d"]
    encoder_bias: Float[Array, " k"]
    decoder: Float[Array, "k d"]
    decoder_bias: Float[Array, " d"]
    active: Bool[Array, " k"]
    """The units left. They come first, and the codes of the others are zero."""
    scale: Float[Array, ""]
    centre: Float[Array, " d"]
    reach: Float[Array, " d"]
    flatness_weight: Float[Array, ""]
    """The weight of `losses.stabilised_flatness` in `loss`."""
    target_error: Float[Array, ""]
    """The squared error a sample that the fit tolerated."""

    trainable: ClassVar[tuple[str, ...]] = Layers._fields

    @classmethod
    def for_data(cls, data: Data, k: int, key: PRNGKeyArray) -> Self:
        """A random network whose inputs and outputs suit the data."""
        mean, (low, high) = data.column_means(), data.column_range()
        scale = jnp.sqrt(data.mean_square(mean)) / _SPREAD
        centre, half = divide((low + high) / 2 - mean, scale)[0], divide((high - low) / 2, scale)[0]
        reach, zero = jnp.maximum(half / _FILL, 1), 0 * scale
        layers = Layers.random(k, centre, _FIRST_BIAS, key)._replace(
            decoder_bias=reach * jnp.arctanh(-centre / reach)
        )
        return cls(
            mean[0], 0 * centre, *layers, jnp.ones(k, bool), scale, centre, reach, zero, zero
        )

    @property
    def layers(self) -> Layers:
        return Layers(self.encoder, self.encoder_bias, self.decoder, self.decoder_bias)

    @property
    def components(self) -> Float[Array, "k d"]:
        """What each unit adds to the output before its tanh, in the data's units."""
        return jnp.where(self.active[..., None], self.scale[..., None, None] * self.decoder, 0)

    def with_layers(self, layers: Layers) -> Self:
        """The network with these weights, and with its removed units silenced."""
        on = self.active[:, None]
        return dataclasses.replace(
            self,
            encoder=jnp.where(on, layers.encoder, 0),
            encoder_bias=jnp.where(self.active, layers.encoder_bias, _SILENT),
            decoder=jnp.where(on, layers.decoder, 0),
            decoder_bias=layers.decoder_bias,
        )

    def project(self) -> Self:
        return self.with_layers(self.layers)

    def compact(self) -> Self:
        """The same network without its removed units."""
        if is_traced(self.active):
            raise ValueError("A trace hides how many units are active; call compact outside it.")
        return self._units(np.flatnonzero(self.active))

    def ordered(self, means: Float[Array, " k"], squares: Float[Array, " k"]) -> Self:
        """The same network with its strongest units first, given the moments of each code.

        Without a flatness term `z` and `1 − z` are as good, and the one that is mostly off is kept.
        """
        flipped = self.active & (means > 0.5) & (self.flatness_weight == 0)
        signs = jnp.where(flipped, -1, 1).astype(means.dtype)
        W, b, V, c = self.layers
        c += jnp.where(flipped[:, None], V, 0).sum(axis=0)
        upright = self.with_layers(Layers(signs[:, None] * W, signs * b, signs[:, None] * V, c))
        strength = (squares - means**2) * row_dot(V, V)[:, 0]
        return upright._units(jnp.argsort(jnp.where(self.active, -strength, 1)))

    def _units(self, index: Array | np.ndarray) -> Self:
        fields = "encoder", "encoder_bias", "decoder", "active"
        return dataclasses.replace(self, **{name: getattr(self, name)[index] for name in fields})

    def inputs(self, centred: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """Centred rows in the network's own units."""
        return centred * divide(1, self.scale)

    def hidden(self, u: Float[Array, "n d"]) -> Float[Array, "n k"]:
        """The codes of inputs."""
        h = jax.nn.sigmoid(matmul(u, self.encoder.T) + self.encoder_bias[None])
        return jnp.where(self.active[None], h, 0)

    def outputs(self, h: Float[Array, "n k"]) -> Float[Array, "n d"]:
        """The inputs that codes stand for."""
        drive = matmul(h, self.decoder) + self.decoder_bias[None]
        return self.centre[None] + self.reach[None] * jnp.tanh(drive / self.reach[None])

    def error(self, inputs: Data) -> Float[Array, ""]:
        """The mean squared length of the residual, in the network's own units."""
        estimate = self.outputs(self.hidden(inputs.X))
        return 2 * losses.reconstruction(inputs.X, estimate, weights=inputs.weights)

    def flatness(self, inputs: Data) -> Float[Array, ""]:
        """The stabilised Flat Minimum Search term."""
        return losses.stabilised_flatness(inputs.X, self.project().layers, weights=inputs.weights)

    def _code_like(self) -> Array:
        return self.decoder

    def _codes(self, centred: Data) -> Array:
        return self.hidden(self.inputs(centred.X))

    def _estimate(self, Z: Array) -> Array:
        return self.scale * self.outputs(Z)

    def _objective(self, centred: Data) -> Array:
        inputs = centred._replace(X=self.inputs(centred.X))
        return self.scale**2 * self.error(inputs) / 2 + self.flatness_weight * self.flatness(inputs)
