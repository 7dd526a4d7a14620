"""L-BFGS with any preconditioner, one evaluation a step, and a line search that suits float32.

The caller owns the point, so it may lie on a manifold: it evaluates the point moved by `step`,
and asks `accepts`; then it calls `remember` and `aim`, or `shorten`.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcode.core.linalg import divide, epsilon, row_sum
from jaxcode.core.trees import select


class Slope(NamedTuple):
    """The loss at a point, and its gradient."""

    loss: Float[Array, ""]
    gradient: Float[Array, "a b"]


class Search(NamedTuple):
    """The step to try next, and the recent steps with the changes of gradient that they met."""

    step: Float[Array, "a b"]
    steps: Float[Array, "memory a b"]
    changes: Float[Array, "memory a b"]

    @classmethod
    def start(cls, like: Array, memory: int) -> Self:
        """A search whose first step is zero, and so always accepted."""
        past = jnp.zeros((memory, *like.shape), like.dtype)
        return cls(jnp.zeros_like(like), past, past)

    def accepts(self, here: Slope, there: Slope, size: Array) -> Bool[Array, ""]:
        """Whether `step` leads downhill. `size` is that of the terms in the loss."""
        rise = there.loss - here.loss
        # Near the optimum the loss drowns in rounding long before its slopes do.
        by_slopes = jnp.sum(self.step * (here.gradient + there.gradient)) / 2
        rise = jnp.where(jnp.abs(rise) < 64 * epsilon(size) * size, by_slopes, rise)
        return ((rise <= 0) & jnp.isfinite(by_slopes)) | (jnp.abs(self.step).max() < epsilon(size))

    def remember(self, change: Array) -> Self:
        """Keep the step just taken, if the loss curved upwards along it."""
        steps, changes = (
            jnp.concatenate([new[None], past[:-1]])
            for new, past in ((self.step, self.steps), (change, self.changes))
        )
        kept = self._replace(steps=steps, changes=changes)
        return select(jnp.sum(self.step * change) > 0, kept, self)

    def aim(
        self, gradient: Array, precondition: Callable[[Array], Array], longest: float = 0.5
    ) -> Self:
        """Set the quasi-Newton step, with no row longer than `longest`."""
        inverse = divide(1, row_sum((self.steps * self.changes).reshape(len(self.steps), -1))[:, 0])

        def strip(rest: Array, pair: tuple[Array, ...]) -> tuple[Array, Array]:
            step, change, inverse = pair
            amount = inverse * jnp.sum(step * rest)
            return rest - amount * change, amount

        def restore(move: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
            step, change, inverse, amount = pair
            return move + (amount - inverse * jnp.sum(change * move)) * step, None

        past = self.steps, self.changes, inverse
        rest, amounts = jax.lax.scan(strip, gradient, past)
        move, _ = jax.lax.scan(restore, precondition(rest), (*past, amounts), reverse=True)
        length = jnp.sqrt(jnp.sum(move**2, axis=1).max())
        return self._replace(step=-move / jnp.maximum(length / longest, 1))

    def shorten(self, here: Slope, there: Slope) -> Self:
        """After a refusal, aim for where the slope along the step should vanish."""
        before, after = (jnp.sum(self.step * end.gradient) for end in (here, there))
        share = jnp.nan_to_num(divide(before, before - after), nan=0.0)
        return self._replace(step=jnp.clip(share, 0.1, 0.5) * self.step)

    def last_scale(self) -> Float[Array, ""]:
        """The inverse curvature along the last step: a preconditioner for when none is known."""
        return divide(jnp.sum(self.steps[0] * self.changes[0]), jnp.sum(self.changes[0] ** 2), 1)
