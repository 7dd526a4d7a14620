"""The full-batch learner: codes and atoms in turn, with momentum on the atoms."""

import dataclasses
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxcode.core.batches import Data
from jaxcode.core.linalg import epsilon, row_dot
from jaxcode.core.method import Learner, Review, Seed
from jaxcode.core.status import Status
from jaxcode.core.trees import select, when
from jaxcode.dictionary.constraints import Atoms
from jaxcode.dictionary.model import Dictionary
from jaxcode.dictionary.starts import replace_weakest
from jaxcode.dictionary.updates import Memory, Rule, momentum_after

# Shares of the mean worth of an atom. Below the first it is restarted at once, early in the fit;
# below the second, on trial.
DEAD, _WEAK = 0.001, 0.4
EARLY_STEPS = 400


def negligible_gain(tol: Array, loss: Array, size: Array) -> Array:
    """The gain that counts as none, where `size` is that of the loss's terms."""
    # The millionth ends an exact fit, whose loss would fall for ever.
    return tol * (loss + 1e-6 * size) + (8 * epsilon(loss)) ** 2 * size


def _rounding(loss: Array, size: Array) -> Array:
    """The rounding error of a squared loss."""
    return 8 * epsilon(loss) * jnp.sqrt(size) * jnp.sqrt(loss)


class Starter(Protocol):
    """What a full-batch learner needs from its method."""

    def _begin(self, data: Data, init: Any, seed: Seed) -> Dictionary: ...

    def _finish(self, model: Dictionary, energy: Array) -> Dictionary: ...


class _Found(NamedTuple):
    model: Dictionary
    energy: Float[Array, " k"]
    loss: Float[Array, ""]


class _State(NamedTuple):
    now: _Found
    settled: _Found
    """The best stationary point so far."""
    ahead: Atoms
    """Where momentum says that the atoms are going; the codes are fitted there."""
    memory: Memory
    gain: Float[Array, ""]
    """What the last step's two halves gained: zero only at a stationary point."""
    streak: Float[Array, ""]
    n_steps: Int[Array, ""]
    n_trials: Int[Array, ""]
    on_trial: Bool[Array, ""]


class Alternating(Learner):
    """Optimal when neither the codes nor the atoms alone can gain `tol` of the loss.

    At such a point it restarts the weakest atom on trial, for as long as that finds better ones.
    """

    method: Starter
    rule: Rule
    max_trials: int = eqx.field(default=0, static=True)
    tol: float = eqx.field(default=1e-6, static=True)
    steps_a_round: int = eqx.field(default=8, static=True)

    success: ClassVar[Status] = Status.optimal

    @property
    def defaults(self) -> tuple[float, int]:
        return self.tol, 20_000

    @property
    def period(self) -> int:
        return self.steps_a_round

    def start(self, data: Data, init: Any, seed: Seed) -> _State:
        model = self.method._begin(data, init, seed)
        atoms, memory = model.components, self.rule.start(model, data)
        zero, none = jnp.zeros((), atoms.dtype), jnp.int32(0)
        now = _Found(model, 0 * atoms[:, 0], zero + jnp.finfo(atoms.dtype).max)
        return _State(now, now, atoms, memory, zero, zero, none, none, none > 0)

    def step(self, state: _State, data: Data, key: PRNGKeyArray) -> tuple[_State, Array]:
        model, last = state.now.model, state.now.model.components
        ahead = dataclasses.replace(model, components=state.ahead)
        atoms, memory, found = self.rule.step(
            ahead, state.memory, data, momentum_after(state.streak)
        )
        model, move = dataclasses.replace(model, components=atoms), atoms - state.ahead
        gain = jnp.abs(found.gain) + jnp.abs(jnp.sum(move * found.pull))
        # While a restarted atom pays off, others may be waiting for their turn.
        gain += jnp.where(state.streak == 0, (state.now.loss - found.loss).clip(0, found.loss), 0)

        energy = jnp.diag(found.gram)
        due = (state.n_steps % self.period == 1) & (state.n_steps < EARLY_STEPS)
        share = jnp.where(state.on_trial, _WEAK, jnp.where(due, DEAD, 0.0))
        atoms, replaced = replace_weakest(
            model, energy, found.loss, data, share, memory.codes, self.rule.expand
        )
        model = dataclasses.replace(model, components=atoms)
        memory = when(replaced.any(), partial(self.rule.forget, model, memory, replaced), memory)

        uphill = jnp.sum(energy[:, None] * move * (atoms - last)) < 0
        uphill |= found.loss > state.now.loss + _rounding(found.loss, self._explained(state))
        streak = jnp.where(uphill | replaced.any(), 0, state.streak + 1)
        state = state._replace(
            now=_Found(model, energy, found.loss),
            ahead=model.constraint.project(atoms + momentum_after(streak) * (atoms - last)),
            memory=memory,
            gain=gain,
            streak=streak,
            n_steps=state.n_steps + 1,
            on_trial=jnp.array(False),
        )
        return state, found.loss

    def review(self, state: _State, data: Data, tol: Array) -> Review:
        now, settled = state.now, state.settled
        negligible = negligible_gain(tol, now.loss, self._explained(state))
        stationary = state.gain <= negligible
        better = stationary & (now.loss < settled.loss - 100 * negligible)
        again = better & (state.n_trials < self.max_trials)
        state = state._replace(
            settled=select(better, now, settled),
            n_trials=state.n_trials + again.astype(jnp.int32),
            on_trial=again,
        )
        state = state._replace(now=select(stationary, state.settled, now))
        return Review(state, jnp.minimum(now.loss, settled.loss), stationary & ~again)

    def model(self, state: _State) -> Dictionary:
        best = select(state.settled.loss < state.now.loss, state.settled, state.now)
        return self.method._finish(best.model, best.energy)

    def _explained(self, state: _State) -> Array:
        return jnp.sum(state.now.energy * row_dot(state.ahead, state.ahead)[:, 0])
