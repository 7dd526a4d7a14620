"""What all linear unmixings share: one product to encode, and one to decode."""

from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcode import losses
from jaxcode.core import checks
from jaxcode.core.batches import Data
from jaxcode.core.centred import CentredModel
from jaxcode.core.linalg import divide, matmul
from jaxcode.core.trees import cast, compiled_rows, is_traced


class Unmixing(CentredModel):
    """A linear code: `z = (x − mean) filtersᵀ`, and `x ≈ z components + mean`."""

    total_variance: Float[Array, ""]
    """The training data's variance, summed over features."""

    is_linear: ClassVar[bool] = True

    if TYPE_CHECKING:  # each subclass stores these, or derives them

        @property
        def filters(self) -> Float[Array, "k d"]: ...

        @property
        def components(self) -> Float[Array, "k d"]: ...

        @property
        def explained_variance(self) -> Float[Array, " k"]: ...

    @property
    def explained_variance_ratio(self) -> Float[Array, " k"]:
        """Each component's share of the training data's variance."""
        return divide(self.explained_variance, self.total_variance[..., None])

    def remove(self, X: ArrayLike, components: Any) -> Float[Array, "*n d"]:
        """`X` less the chosen components: their numbers, or a boolean for each.

        What the model does not explain stays, so removing none returns `X`.
        """
        chosen = _chosen(components, len(self._code_like()))
        return _remove(self, checks.floats(X, "X", self.mean.dtype), self.encode(X), chosen)

    def _code_like(self) -> Array:
        return self.components

    def _codes(self, centred: Data) -> Float[Array, "n k"]:
        return matmul(centred.X, self.filters.T)

    def _estimate(self, Z: Array) -> Array:
        return matmul(Z, self.components)

    def _objective(self, centred: Data) -> Float[Array, ""]:
        estimate = self._estimate(self._codes(centred))
        return losses.reconstruction(
            centred.X, estimate, mask=centred.mask, weights=centred.weights
        )


@compiled_rows(1)
def _remove(model: Unmixing, X: Array, Z: Array, chosen: Array) -> Array:
    return X - matmul(Z, jnp.where(chosen[:, None], cast(model, X.dtype).components, 0))


def _chosen(components: Any, k: int) -> Any:
    """A boolean for each of `k` components."""
    if isinstance(components, set | frozenset):
        components = list(components)
    found = checks.array(components, "components").reshape(-1)
    if found.dtype == bool and len(found) == k:
        return found
    whole = jnp.issubdtype(found.dtype, jnp.integer)
    if whole and is_traced(found):
        return jnp.zeros(k, bool).at[found].set(True)
    found = np.asarray(found)
    if len(found) and not (whole and -k <= int(found.min()) and int(found.max()) < k):
        raise ValueError(
            f"components must be numbers from 0 to {k - 1}, or {k} booleans, not {components!r}."
        )
    return np.isin(np.arange(k), found.astype(int) % k)
