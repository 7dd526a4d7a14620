"""Whitening that finds the data's rank, and leaves the null directions out."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxcode.core import arguments, checks, offsets
from jaxcode.core.batches import Data
from jaxcode.core.linalg import matmul, upright_signs
from jaxcode.core.trees import compiled, is_hidden, is_traced
from jaxcode.ica.factor import Factor, factorise, rank_threshold
from jaxcode.ica.model import Unmixing

# Columns this much smaller than the largest are taken to have other units.
_OTHER_UNITS = 100


class Whitening(Unmixing):
    """`encode` gives uncorrelated codes of unit variance, and `decode` undoes it."""

    filters: Float[Array, "k d"]  # pyright: ignore[reportIncompatibleMethodOverride]
    components: Float[Array, "k d"]  # pyright: ignore[reportIncompatibleMethodOverride]
    rank: Int[Array, ""]
    """The numerical rank of the data."""

    trainable: ClassVar[tuple[str, ...]] = ()

    @property
    def explained_variance(self) -> Float[Array, " k"]:
        return jnp.sum(self.components**2, axis=-1)


def whitening(
    X: ArrayLike,
    n_components: int | None = None,
    *,
    kind: str = "pca",
    weights: ArrayLike | None = None,
) -> Whitening:
    """The transform that gives the rows of `X` zero mean and the identity as their covariance.

    Args:
        X: the samples, `(n_samples, n_features)`.
        n_components: how many principal directions to keep; by default, the numerical rank.
            Under a trace, where that is unknown, null directions get zero filters.
        kind: `"pca"` for codes along the principal directions, strongest first; `"zca"` for codes
            turned back to the data's own axes, one a feature.
        weights: a count for each row.
    """
    size = arguments.optional_count(n_components, "n_components")
    arguments.choice(kind, "kind", ("pca", "zca"))
    model = find_whitening(X, checks.data(X, None, weights), size, size or 1)
    if size is None and not is_traced(model):
        model = leading(model, int(model.rank))
    return model if kind == "pca" else _turned_back(model)


def find_whitening(raw: Any, data: Data, size: int | None, least_rank: int) -> Whitening:
    """The PCA whitening of `size` directions, or of all. Refuses data below `least_rank`."""
    origin = offsets.typical_row(data)
    X, left = offsets.centre_if_lossy(raw, data.X, origin)
    left = np.zeros(origin.shape, origin.dtype) if left is None else left
    model = _whiten(data._replace(X=X), origin, left, _precision(raw, data.X), size)
    if is_traced(model):
        if least_rank > min(data.X.shape):
            raise ValueError(
                f"X has shape {data.X.shape}, so its rank is below the {least_rank} components "
                "asked for; ask for fewer."
            )
    elif (rank := int(model.rank)) == 0:
        raise ValueError("X has rank 0: its rows are all the same, so there is nothing to unmix.")
    elif rank < least_rank:
        raise ValueError(
            f"X has rank {rank}, too low for {least_rank} components; ask for at most {rank}. "
            "An average reference, a copied or constant channel, or too few rows lowers the rank."
        )
    return model


def _precision(raw: Any, checked: Any) -> float:
    """The relative rounding error of the caller's numbers."""
    found = checked if is_traced(raw) else checks.array(raw, "X")
    if not jnp.issubdtype(found.dtype, jnp.floating):
        return float(jnp.finfo(checked.dtype).eps) if is_traced(raw) else 0.0
    if found.dtype.itemsize > 4 and not is_hidden(found):
        # Recordings are often stored in float32, and widened by the program that reads them.
        sample = np.asarray(found)[:: max(1, len(found) // 64)]
        with np.errstate(over="ignore"):
            if (sample == sample.astype(np.float32)).all():
                return float(np.finfo(np.float32).eps)
    return float(jnp.finfo(found.dtype).eps)


@compiled
def _whiten(data: Data, origin: Array, left: Any, precision: Any, size: int | None) -> Whitening:
    threshold = rank_threshold(origin, precision)
    grain = 4 * jnp.asarray(precision, origin.dtype) * jnp.abs(origin)
    factor = factorise(data, left, threshold, grain)
    live, rank = factor.live[:, None], factor.live.sum(dtype=jnp.int32)
    factor = factor._replace(
        filters=jnp.where(live, factor.filters, 0), root=jnp.where(live, factor.root, 0)
    )
    filters = jax.lax.cond(rank < data.X.shape[1], _blind_to_null, lambda f: f.filters, factor)
    filters, root = filters / factor.scale, factor.root * factor.scale
    turn = _principal_turn(root, factor.live)[:size]
    components = matmul(turn, root)
    signs = upright_signs(components)
    mean, remainder = offsets.add_exactly(factor.mean[0], origin[0])
    return Whitening(
        mean, remainder, jnp.sum(root**2), signs * matmul(turn, filters), signs * components, rank
    )


def _blind_to_null(factor: Factor) -> Array:
    """The filters that agree with these on the data, and ignore the directions that it lacks."""
    units = jnp.maximum(factor.scale / factor.scale.max(), 1 / _OTHER_UNITS)
    span = jnp.linalg.qr((factor.root * units).T)[0]
    span = jnp.where(factor.live[None], span, 0)
    return matmul(matmul(factor.filters / units, span), span.T) * units


def _principal_turn(root: Float[Array, "r d"], live: Array) -> Float[Array, "r r"]:
    """The rotation onto the principal directions, strongest first, with zeros for null ones."""
    # With its large columns first, the SVD resolves directions of very different sizes.
    graded = root[:, jnp.argsort(-jnp.sum(root**2, axis=0))]
    # Null rows are given the largest size, so that they cannot mix with small live ones.
    apart = jnp.diag(jnp.where(live, 0, 2 * jnp.linalg.norm(root)))
    turn = jnp.linalg.svd(jnp.hstack([graded, apart]), full_matrices=False)[0].T
    return jnp.where(live[:, None], jnp.roll(turn, live.sum(), axis=0), 0)


@compiled
def leading(model: Whitening, size: int) -> Whitening:
    return dataclasses.replace(
        model, filters=model.filters[:size], components=model.components[:size]
    )


@compiled
def _turned_back(model: Whitening) -> Whitening:
    directions, triangle = jnp.linalg.qr(model.components.T)
    directions *= jnp.sign(jnp.diag(triangle))[None]
    filters, components = (matmul(directions, m) for m in (model.filters, model.components))
    return dataclasses.replace(model, filters=filters, components=components)
