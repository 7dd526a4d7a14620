"""A model's last sources switched off: in place, so that its programs still serve, or removed."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxcode.losses.ensemble import Gaussian
from jaxcode.nonlinear.model import BayesianNetwork

_BY_SOURCE = "A", "source_scale", "source_mean", "source_logit"
_CERTAIN = -20.0


def silenced(model: BayesianNetwork, size: int) -> BayesianNetwork:
    """The model whose sources from `size` on are sure to add nothing to any row's cost."""

    def fill(leaf: np.ndarray, value: float) -> np.ndarray:
        return np.concatenate([leaf[:size], np.full_like(leaf[size:], value)])

    def silence(part: Gaussian) -> Gaussian:
        mean, log_std = jax.device_get((part.mean, part.log_std))
        parts = fill(mean, 0), None if log_std is None else fill(log_std, _CERTAIN)
        return Gaussian(*jax.device_put(parts))

    return _with_sources(model, silence)


def without(model: BayesianNetwork, size: int) -> BayesianNetwork:
    """The model of the first `size` sources."""

    def leading(part: Gaussian) -> Gaussian:
        return jax.tree.map(lambda leaf: jax.device_put(np.asarray(leaf)[:size]), part)

    active = np.asarray(model.active_sources)[:size]
    return dataclasses.replace(_with_sources(model, leading), active_sources=active)


def _with_sources(
    model: BayesianNetwork, change: Callable[[Gaussian], Gaussian]
) -> BayesianNetwork:
    parts = {name: change(getattr(model.unknowns, name)) for name in _BY_SOURCE}
    return dataclasses.replace(model, unknowns=dataclasses.replace(model.unknowns, **parts))
