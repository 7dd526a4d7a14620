"""The full-batch schedule, and the two ways to step through it."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxcode.core import gradient
from jaxcode.core.batches import Data
from jaxcode.core.method import Learner, Review, Seed
from jaxcode.core.quasi_newton import Search, Slope
from jaxcode.core.status import Status
from jaxcode.core.trees import select
from jaxcode.losses.ensemble import Gaussian
from jaxcode.nonlinear import natural
from jaxcode.nonlinear.beliefs import USED, Beliefs, cost, informed_share
from jaxcode.nonlinear.model import BayesianNetwork
from jaxcode.nonlinear.starts import independent_start

# The stages. Until the third, the weights' variances and priors are held: free, they would switch
# hidden units off before those had found their work.
SOURCES_HELD, PRIORS_HELD, GAUSSIAN, MIXTURES = range(4)


class Starter(Protocol):
    """What the schedule needs from its method."""

    @property
    def _live(self) -> Array: ...

    def _first(self, data: Data, init: Any, seed: Seed) -> tuple[BayesianNetwork, Beliefs, int]: ...


class _State(NamedTuple):
    model: BayesianNetwork
    """Everything but the unknowns, which are in `beliefs`."""
    beliefs: Beliefs
    memory: Any
    loss: Float[Array, ""]
    reviewed: Float[Array, ""]
    stage: Int[Array, ""]
    n_stalls: Int[Array, ""]
    n_steps: Int[Array, ""]


def _held(change: Beliefs, stage: Array, live: Array) -> Beliefs:
    """A gradient or a step, with zeros for what this stage holds."""

    def until(first: int, part: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.where(stage >= first, leaf, 0), part)

    u = change.unknowns
    u = eqx.tree_at(lambda u: u.A.mean, u, jnp.where(live, u.A.mean, 0))
    parts = {
        name: Gaussian(layer.mean, until(GAUSSIAN, layer.log_std))
        for name, layer in (("A", u.A), ("a", u.a), ("B", u.B), ("b", u.b))
    }
    for name in ("unit_scale", "source_scale", "prior_mean", "prior_scale"):
        parts[name] = until(GAUSSIAN, getattr(u, name))
    for name in ("source_mean", "source_logit"):
        parts[name] = until(MIXTURES, getattr(u, name))
    return Beliefs(dataclasses.replace(u, **parts), *until(PRIORS_HELD, change[1:]))


class Sweeps(Learner):
    """A plateau is when, in the last stage, enough rounds have gained under `tol` nats a sample."""

    method: Starter

    success: ClassVar[Status] = Status.plateau
    stage_ends: ClassVar[tuple[int, int, int]]
    most_stalls: ClassVar[int]

    @property
    def defaults(self) -> tuple[float, int]:
        return 1e-3, 50_000

    @abc.abstractmethod
    def _memory(self, state: _State, rows: Data, fresh: Array | None) -> Any:
        """What the next round's steps need. `fresh` marks a new stage; None, the very start."""

    @abc.abstractmethod
    def _move(self, state: _State, rows: Data) -> tuple[Beliefs, Any, Array]:
        """The next beliefs and memory, and the cost."""

    def start(self, data: Data, init: Any, seed: Seed) -> _State:
        model, beliefs, stage = self.method._first(data, init, seed)
        worst, none = jnp.array(jnp.finfo(data.X.dtype).max, data.X.dtype), jnp.int32(0)
        state = _State(model, beliefs, None, worst, worst, jnp.int32(stage), none, none)
        return state._replace(memory=self._memory(state, own_rows(model, data), None))

    def step(self, state: _State, data: Data, key: PRNGKeyArray) -> tuple[_State, Array]:
        beliefs, memory, loss = self._move(state, own_rows(state.model, data))
        state = state._replace(beliefs=beliefs, memory=memory, loss=loss, n_steps=state.n_steps + 1)
        return state, loss + state.model.units_cost(data)

    def review(self, state: _State, data: Data, tol: Array) -> Review:
        rows, stage = own_rows(state.model, data), state.stage
        mixed = state.beliefs.unknowns.source_scale.mean.shape[1] > 1
        last = stage == (MIXTURES if mixed else GAUSSIAN)
        n_stalls = state.n_stalls + (last & (state.loss > state.reviewed - tol)).astype(jnp.int32)
        due = ~last & (
            state.n_steps >= jnp.array(self.stage_ends, jnp.int32)[jnp.minimum(stage, GAUSSIAN)]
        )
        beliefs = state.beliefs
        if mixed:
            turning = due & (stage == GAUSSIAN)
            beliefs = jax.lax.cond(
                turning, lambda b: independent_start(b, rows), lambda b: b, beliefs
            )
        state = state._replace(
            beliefs=beliefs,
            reviewed=jnp.where(due, jnp.finfo(tol.dtype).max, state.loss),
            stage=stage + due.astype(jnp.int32),
            n_stalls=n_stalls,
        )
        used = informed_share(beliefs.sources, data.shares) > USED
        state = state._replace(
            model=dataclasses.replace(state.model, active_sources=used),
            memory=self._memory(state, rows, due),
        )
        return Review(state, state.loss, n_stalls >= self.most_stalls)

    def model(self, state: _State) -> BayesianNetwork:
        return dataclasses.replace(state.model, unknowns=state.beliefs.unknowns).ordered()


def own_rows(model: BayesianNetwork, data: Data) -> Data:
    """The learner's rows, in the network's units."""
    return model.standardised(data._replace(X=data.X - model.mean[None]))


def _cost(beliefs: Beliefs, state: _State, rows: Data) -> Array:
    return cost(beliefs.unknowns, beliefs.sources, rows, state.model.n_samples)


class NaturalSweeps(Sweeps):
    """L-BFGS on everything at once, preconditioned by `natural`."""

    stage_ends: ClassVar[tuple[int, int, int]] = 25, 325, 625
    most_stalls: ClassVar[int] = 2

    @property
    def period(self) -> int:
        return 25

    def _memory(self, state: _State, rows: Data, fresh: Array | None) -> Any:
        nothing = jnp.zeros_like(ravel_pytree(state.beliefs)[0])[:, None]
        search = Search.start(nothing, 10), Slope(nothing[0, 0], nothing)
        search = search if fresh is None else select(fresh, search, state.memory[:2])
        return *search, natural.measure(state.beliefs, rows)

    def _move(self, state: _State, rows: Data) -> tuple[Beliefs, Any, Array]:
        search, here, metric = state.memory
        point, rebuild = ravel_pytree(state.beliefs)

        def column(change: Beliefs) -> Array:
            return ravel_pytree(_held(change, state.stage, self.method._live))[0][:, None]

        def precondition(slope: Array) -> Array:
            return column(natural.precondition(metric, rebuild(slope[:, 0]), rows))

        moved = rebuild(point + search.step[:, 0])
        loss, slope = jax.value_and_grad(_cost)(moved, state, rows)
        there = Slope(loss, column(slope))

        def onwards() -> tuple[Beliefs, Search, Slope]:
            learned = search.remember(there.gradient - here.gradient)
            return moved, learned.aim(there.gradient, precondition, 1.0), there

        beliefs, next_search, now = jax.lax.cond(
            search.accepts(here, there, jnp.asarray(rows.X.shape[1], loss.dtype)),
            onwards,
            lambda: (state.beliefs, search.shorten(here, there), here),
        )
        return beliefs, (next_search, now, metric), now.loss


class OptaxSweeps(Sweeps):
    """Any optax optimiser on everything at once. Each stall halves its steps."""

    optimizer: optax.GradientTransformation = eqx.field(static=True)

    stage_ends: ClassVar[tuple[int, int, int]] = 100, 1000, 2000
    most_stalls: ClassVar[int] = 7

    @property
    def period(self) -> int:
        return 100

    def _memory(self, state: _State, rows: Data, fresh: Array | None) -> Any:
        return (
            gradient.start_optimizer(self.optimizer, state.beliefs)
            if fresh is None
            else state.memory
        )

    def _move(self, state: _State, rows: Data) -> tuple[Beliefs, Any, Array]:
        def held_cost(beliefs: Beliefs) -> Array:
            return _cost(_held_at(beliefs, state, self.method._live), state, rows)

        rate = 0.5 ** state.n_stalls.astype(rows.X.dtype)
        moved, memory, loss = gradient.descend(
            self.optimizer, state.memory, state.beliefs, held_cost, rate
        )
        return _held_at(moved, state, self.method._live), memory, loss


def _held_at(beliefs: Beliefs, state: _State, live: Array) -> Beliefs:
    """The beliefs, with what this stage holds as it is in the state."""
    change = _held(jax.tree.map(jnp.subtract, beliefs, state.beliefs), state.stage, live)
    return jax.tree.map(jnp.add, state.beliefs, change)
