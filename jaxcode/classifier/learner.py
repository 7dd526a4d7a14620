"""Fits every class in one compiled program."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxcode.classifier.model import Classifier
from jaxcode.core import devices
from jaxcode.core.batches import Data
from jaxcode.core.members import map_members
from jaxcode.core.method import Learner, Review, Seed
from jaxcode.core.trees import take, when


class PerClass(NamedTuple):
    """A start for each class."""

    starts: Any


class _Member(NamedTuple):
    """One run on one class."""

    state: Any
    label: Int[Array, ""]
    loss: Float[Array, ""]
    converged: Bool[Array, ""]


class _State(NamedTuple):
    members: _Member
    rows: Int[Array, "classes size"] | None
    """Each class's rows, padded with `n`; None if the rows must stay on their devices."""
    shares: Float[Array, " classes"]


class ByClass(Learner):
    """Runs another learner on every class, padded to one size by weightless rows."""

    learner: Learner
    classes: tuple[Any, ...] = eqx.field(static=True)
    size: int
    ensemble: int
    restarts: int = 1

    @property
    def success(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.learner.success

    @property
    def defaults(self) -> tuple[float, int]:
        return self.learner.defaults

    @property
    def period(self) -> int:
        return self.learner.period

    def with_restarts(self, restarts: int) -> tuple[Learner, int]:
        return ByClass(self.learner, self.classes, self.size, self.ensemble, restarts), 1

    def start(self, data: Data, init: Any, seed: Seed) -> _State:
        n_classes, runs, n = len(self.classes), self.ensemble * self.restarts, len(data.X)
        labels = jnp.arange(n_classes, dtype=jnp.int32)
        rows = None
        if devices.n_holding(n) == 1:
            rows = jax.lax.map(
                lambda c: jnp.nonzero(data.labels == c, size=self.size, fill_value=n)[0], labels
            )

        def start(place: tuple[Array, Array]) -> _Member:
            label, run = place
            key = jax.random.fold_in(jax.random.fold_in(seed.key, label), run)
            first = take(init.starts, label) if isinstance(init, PerClass) else init
            own = Seed(key, seed.shared_key, jnp.array(False))
            state = self.learner.start(_subset(data, rows, label), first, own)
            return _Member(state, label, jnp.zeros((), data.X.dtype), jnp.array(False))

        members = map_members(
            start, (jnp.repeat(labels, runs), jnp.tile(jnp.arange(runs), n_classes))
        )
        shares = jax.lax.map(lambda c: jnp.where(data.labels == c, data.shares, 0).sum(), labels)
        return _State(members, rows, shares)

    def step(self, state: _State, data: Data, key: PRNGKeyArray) -> tuple[_State, Array]:
        def step(member: _Member, own: Data, index: Array) -> _Member:
            moved, loss = self.learner.step(member.state, own, jax.random.fold_in(key, index))
            return member._replace(state=moved, loss=loss)

        return self._visit(step, state, data)

    def review(self, state: _State, data: Data, tol: Array) -> Review:
        def review(member: _Member, own: Data, _: Array) -> _Member:
            moved, loss, converged = self.learner.review(member.state, own, tol)
            return _Member(moved, member.label, loss, converged)

        state, loss = self._visit(review, state, data)
        return Review(state, loss, state.members.converged.all())

    def model(self, state: _State) -> Classifier:
        losses = state.members.loss.reshape(-1, self.restarts)
        best = self.restarts * jnp.arange(len(losses)) + jnp.argmin(losses, axis=1)
        models = jax.lax.map(self.learner.model, take(state.members.state, best))
        shape = len(self.classes), self.ensemble
        return Classifier(
            jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), models), self.classes
        )

    def _visit(self, function: Any, state: _State, data: Data) -> tuple[_State, Array]:
        """Apply `function` to each member that has not converged; also return the overall loss."""

        def visit(indexed: tuple[_Member, Array]) -> _Member:
            member, index = indexed

            def work() -> _Member:
                return function(member, _subset(data, state.rows, member.label), index)

            return when(~member.converged, work, member)

        members = map_members(visit, (state.members, jnp.arange(len(state.members.label))))
        losses = members.loss.reshape(len(self.classes), self.ensemble, -1).min(axis=2).mean(axis=1)
        return state._replace(members=members), jnp.sum(state.shares * losses)


def _subset(data: Data, places: Int[Array, "classes size"] | None, label: Array) -> Data:
    """The rows of one class, among weightless ones."""
    if places is None:
        return Data(data.X, data.mask, jnp.where(data.labels == label, data.shares, 0))
    real = places[label] < len(data.X)
    rows = jnp.where(real, places[label], places[label, 0])
    return data.rows(rows)._replace(weights=jnp.where(real, take(data.shares, rows), 0))
