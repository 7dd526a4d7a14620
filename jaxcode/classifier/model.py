"""The fitted classifier."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from jaxcode.core import checks, offsets
from jaxcode.core.batches import Data, observed
from jaxcode.core.chunks import chunk_rows, map_rows
from jaxcode.core.saving import Saveable
from jaxcode.core.trees import Module, compiled_rows, is_traced, take


class Classifier(Module, Saveable):
    """One model a class, or several whose errors are averaged."""

    models: Any
    """All the models as one pytree, with the leading axes `(n_classes, ensemble)`."""
    classes: tuple[Any, ...] = eqx.field(static=True)
    origin: Float[Array, "1 d"] | None = None
    """Where the models' coordinates have their zero."""

    def errors(self, X: ArrayLike, *, mask: ArrayLike | None = None) -> Float[Array, "*n classes"]:
        """`½‖x − reconstruction‖²` of each row under each class, in the order of `classes`."""
        like = jax.ShapeDtypeStruct(self.models.components.shape[2:], self.models.components.dtype)
        data, lone = checks.samples(X, mask, like)
        errors = _errors(self.models, offsets.centre_data(X, data, self.origin))
        return errors[0] if lone else errors

    def predict(self, X: ArrayLike, *, mask: ArrayLike | None = None) -> Any:
        """The class of each row. Under a trace, the classes must be numbers."""
        best = jnp.argmin(self.errors(X, mask=mask), axis=-1)
        return (jnp if is_traced(best) else np).asarray(self.classes)[best]

    def of_class(self, label: Any, member: int = 0) -> Any:
        """The model of one class."""
        if label not in self.classes:
            raise ValueError(f"label must be one of {self.classes}, not {label!r}.")
        model = take(take(self.models, self.classes.index(label)), member)
        return model if self.origin is None else model.shifted(self.origin)

    def shifted(self, origin: Float[Array, "1 d"]) -> "Classifier":
        """The classifier of the same data moved by `origin`."""
        return Classifier(self.models, self.classes, origin)


@compiled_rows(1)
def _errors(models: Any, data: Data) -> Array:
    def under(model: Any) -> Array:
        def error(model: Any, x: Array, mask: Array | None) -> Array:
            return jnp.sum(observed(x - model.reconstruct(x, mask=mask), mask) ** 2, axis=1) / 2

        chunk = chunk_rows(8192, data.X.shape[1])
        return map_rows(Partial(error, model), data.X, data.mask, chunk=chunk)

    return jax.lax.map(lambda members: jax.lax.map(under, members).mean(axis=0), models).T
