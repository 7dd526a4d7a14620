"""The compiled part of every fit: rounds of steps, their history, and why they stopped."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxcode.core.batches import Data
from jaxcode.core.members import map_members
from jaxcode.core.method import Frame, Learner, Method, Seed
from jaxcode.core.status import Status
from jaxcode.core.trees import all_finite, cast, compiled, select, take

RUNNING = int(Status.max_steps)
"""The status of a run that has not stopped by itself."""


class Fit(eqx.Module):
    """What `fit` returns. Under a trace every field holds arrays."""

    model: Any
    status: Any
    """A `Status`; under a trace, its integer."""
    converged: Any
    """Whether the status is `optimal` or `plateau`."""
    n_steps: Any
    history: Float[Array, " n_steps"]
    """The loss at each step, on that step's batch. Under a trace, NaN pads it to `max_steps`."""


class Job(NamedTuple):
    """A checked call of `fit`, with the data and the start in the learner's frame."""

    method: Method
    learner: Learner
    data: Any
    init: Any
    frame: Frame
    key: PRNGKeyArray
    tol: Any
    max_steps: int
    restarts: int


class Run(NamedTuple):
    """One restart. The functions below take them stacked on a leading axis."""

    state: Any
    key: Int[Array, " 2"]
    """Raw key data, which a checkpoint can store."""
    n_steps: Int[Array, ""]
    status: Int[Array, ""]
    loss: Float[Array, ""]
    """The loss at the last review."""
    history: Float[Array, " length"]
    """A ring: step `i` is at `i % length`."""


@compiled
def start(
    method: Method,
    learner: Learner,
    data: Data,
    init: Any,
    key: PRNGKeyArray,
    restarts: Int[ArrayLike, " runs"],
    length: int,
    is_checked: bool = False,
) -> Run:
    """The runs with these numbers, before their first step.

    `is_checked` says that the host has already read the data for bad values.
    """
    dtype = data.X.dtype
    learner, init = cast((learner, init), dtype)
    key, shared_key = jax.random.split(key)
    is_valid = is_checked or method._is_valid(data) & all_finite(init)
    status = jnp.where(is_valid, RUNNING, int(Status.non_finite))

    def one(index: Array) -> Run:
        start_key, step_key = jax.random.split(jax.random.fold_in(key, index))
        state = learner.start(data, init, Seed(start_key, shared_key, index == 0))
        loss, history = jnp.array(jnp.inf, dtype), jnp.full(length, jnp.nan, dtype)
        bits = jax.random.key_data(step_key)
        return Run(state, bits, jnp.int32(0), status.astype(jnp.int32), loss, history)

    return map_members(one, restarts)


@compiled
def advance(learner: Learner, data: Data, runs: Run, tol: Any, until: Any) -> Run:
    """Take each run on to step `until`, unless it stops first."""
    learner, tol = cast((learner, tol), data.X.dtype)

    def play_round(run: Run) -> Run:
        key = jax.random.wrap_key_data(run.key)

        def step(index: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
            state, loss = learner.step(carry[0], data, jax.random.fold_in(key, index))
            return state, carry[1].at[index % len(run.history)].set(loss)

        end = run.n_steps + jnp.minimum(learner.period, until - run.n_steps)
        state, history = jax.lax.fori_loop(run.n_steps, end, step, (run.state, run.history))
        state, loss, converged = learner.review(state, data, tol)
        status = jnp.where(converged & (tol >= 0), int(learner.success), run.status)
        good = all_finite((state, loss))
        state, end, status, loss = select(
            good,
            (state, end, status, loss),
            (run.state, run.n_steps, jnp.int32(Status.non_finite), run.loss),
        )
        return Run(state, run.key, end, status, loss, history)

    def going(run: Run) -> Array:
        return (run.status == RUNNING) & (run.n_steps < until)

    return map_members(partial(jax.lax.while_loop, going, play_round), runs)


def fit_inside(learner: Learner, data: Data, init: Any, seed: Seed) -> Any:
    """The model of one run on default settings, for a learner that starts from another's."""
    tol, max_steps = learner.defaults
    worst, history = jnp.array(jnp.inf, data.X.dtype), jnp.zeros(1, data.X.dtype)
    state = learner.start(data, init, seed)
    run = Run(
        state, jax.random.key_data(seed.key), jnp.int32(0), jnp.int32(RUNNING), worst, history
    )
    runs = advance(learner, data, jax.tree.map(lambda a: a[None], run), tol, jnp.int32(max_steps))
    return learner.model(take(runs.state, 0))


@compiled
def finish(learner: Learner, groups: list[Run], frame: Frame) -> tuple[Any, Int[Array, ""]]:
    """The model of the run with the lowest loss, and that run's index."""
    runs = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *groups)
    failed = runs.status == int(Status.non_finite)
    best = jnp.argmin(jnp.where(failed & ~failed.all(), jnp.inf, runs.loss))
    model = cast(learner, runs.loss.dtype).model(take(runs.state, best))
    return frame.leave(model), best


@compiled
def run_traced(job: Job) -> Fit:
    """A whole fit in one program."""
    method, learner, data, init, frame, key, tol, max_steps, restarts = job
    runs = start(method, learner, data, init, key, jnp.arange(restarts), max_steps)
    runs = advance(learner, data, runs, tol, jnp.int32(max_steps))
    model, best = finish(learner, [runs], frame)
    status, n_steps, history = runs.status[best], runs.n_steps[best], runs.history[best]
    history = jnp.where(jnp.arange(len(history), dtype=jnp.int32) < n_steps, history, jnp.nan)
    return Fit(model, status, status <= int(Status.plateau), n_steps, history)
