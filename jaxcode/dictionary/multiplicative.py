"""NMF under a beta divergence: multiplicative updates (Févotte and Idier 2011), with momentum."""

import dataclasses
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxcode.core import divergence
from jaxcode.core.batches import Data, observed
from jaxcode.core.chunks import map_rows, sweep
from jaxcode.core.lazy import is_lazy
from jaxcode.core.linalg import divide, epsilon, matmul, row_dot, row_norm, row_sum
from jaxcode.core.loop import fit_inside
from jaxcode.core.method import Learner, Review, Seed
from jaxcode.core.sparse import Sparse
from jaxcode.core.status import Status
from jaxcode.dictionary.alternating import (
    DEAD,
    EARLY_STEPS,
    Starter,
    negligible_gain,
)
from jaxcode.dictionary.model import Dictionary
from jaxcode.dictionary.starts import replace_weakest
from jaxcode.dictionary.updates import Memory, Rule, Statistics, momentum_after
from jaxcode.encoders.dispatch import find_codes
from jaxcode.encoders.problem import Plan, Problem, Rows
from jaxcode.encoders.scaled import first_codes

# Multiplying cannot leave zero, so entries stay above this share of their row's largest.
_FLOOR = 1e-13
# Tall data starts from a fit to a sample, once that saves more time than it takes to compile.
_SAMPLE_ROWS, _SAMPLE_ROWS_AN_ATOM = 4096, 128
_TALL_SAMPLES, _TALL_ENTRIES = 8, 2**21


class _Factor(NamedTuple):
    now: Array
    last: Array

    def ahead(self, momentum: Array) -> Array:
        """Further along the last step, as a ratio, so that entries stay positive."""
        growth = jnp.clip(divide(self.now, self.last, 1), 0.5, 2)
        onward = jnp.where(
            growth > 1, 1 + momentum * (1 - 1 / growth), 1 / (1 + momentum * (1 / growth - 1))
        )
        return _floored(self.now * onward)


def _floored(factor: Array) -> Array:
    return jnp.maximum(factor, _FLOOR * factor.max(axis=1, keepdims=True))


def lifted(model: Dictionary, atoms: Array) -> Array:
    """New atoms with their zeros raised, since those would take long to grow."""
    return model.constraint.project(atoms + 0.1 * atoms.mean(axis=1, keepdims=True))


class _State(NamedTuple):
    model: Dictionary
    atoms: _Factor
    codes: _Factor
    streak: Float[Array, ""]
    loss: Float[Array, ""]
    gain: Float[Array, ""]
    size: Float[Array, ""]
    """The size of the loss's terms, which sets its rounding error."""
    energy: Float[Array, " k"]
    n_rounds: Int[Array, ""]


class Multiplicative(Learner):
    """Optimal when the gradient, scaled as in the updates, promises under `tol` of the loss."""

    method: Starter
    tol: float = eqx.field(static=True)

    success: ClassVar[Status] = Status.optimal

    @property
    def defaults(self) -> tuple[float, int]:
        return self.tol, 20_000

    @property
    def period(self) -> int:
        return 8

    def start(self, data: Data, init: Any, seed: Seed) -> _State:
        model = self.method._begin(data, init, seed)
        size = max(_SAMPLE_ROWS, _SAMPLE_ROWS_AN_ATOM * len(model.components))
        is_tall = len(data.X) >= _TALL_SAMPLES * size and data.X.size >= _TALL_ENTRIES
        if init is None and is_tall and not is_lazy(data.X):
            opening = fit_inside(self, _sample(data, size, seed.key), model.components, seed)
            model = dataclasses.replace(model, components=opening.components)
        atoms = model.components
        problem = Problem(atoms, model.penalty, model.beta)
        rows = Rows(data.X, data.mask)
        codes = map_rows(partial(first_codes, problem), rows, products=True)
        codes, zero = codes / problem.lengths, jnp.zeros((), atoms.dtype)
        highest = zero + jnp.finfo(atoms.dtype).max
        return _State(
            model,
            _Factor(atoms, atoms),
            _Factor(codes, codes),
            zero,
            highest,
            zero,
            zero,
            0 * codes[0],
            jnp.int32(0),
        )

    def step(self, state: _State, data: Data, key: PRNGKeyArray) -> tuple[_State, Array]:
        model, beta, n_fixed = state.model, state.model.beta, state.model.constraint.n_fixed
        momentum = momentum_after(state.streak)
        atoms = state.atoms.ahead(momentum).at[:n_fixed].set(state.atoms.now[:n_fixed])
        # Penalties see each code times its atom's length, so no atom evades them by growing.
        lengths = row_norm(atoms).at[:n_fixed].set(1).T
        costs = jax.vmap(jax.value_and_grad(model.penalty.value))

        def visit(shares: Array, rows: Rows, codes: _Factor) -> tuple[Array, tuple]:
            z = codes.ahead(momentum)
            up, down, _ = _forces(rows, z, atoms, shares, beta)
            down = atoms.sum(axis=1)[None] if down is None else matmul(down, atoms.T)
            z, gains = _multiply(
                z, matmul(up, atoms.T), down + lengths * costs(z * lengths)[1], beta
            )

            up, down, misfit = _forces_on_atoms(rows, z, atoms, shares, beta)
            cost, slopes = costs(z * lengths)
            loss, gain = misfit + jnp.sum(shares * cost), jnp.sum(shares * gains)
            return z, (up, down, matmul(shares, z * slopes)[:, None], loss, gain)

        codes, (up, down, strain, loss, gain) = sweep(
            visit, data.shares, Rows(data.X, data.mask), state.codes, products=beta == 1
        )
        moved, gains = _multiply(atoms, up, down + strain * divide(atoms, lengths.T), beta)
        moved = jnp.where(row_norm(moved) > 0, moved, atoms).at[:n_fixed].set(atoms[:n_fixed])
        size = jnp.sum(atoms * down)
        streak = jnp.where(loss > state.loss + epsilon(loss) * size, 0, state.streak + 1)
        factors = _Factor(moved, state.atoms.now), _Factor(codes, state.codes.now)
        gain += gains[n_fixed:].sum()
        return _State(model, *factors, streak, loss, gain, size, state.energy, state.n_rounds), loss

    def review(self, state: _State, data: Data, tol: Array) -> Review:
        lengths = row_norm(state.atoms.now).at[: state.model.constraint.n_fixed].set(1)
        atoms = _Factor(*(divide(factor, lengths) for factor in state.atoms))
        codes = _Factor(*(factor * lengths.T for factor in state.codes))
        model = dataclasses.replace(state.model, components=atoms.now)
        energy = matmul(data.shares, codes.now**2)

        share = jnp.where(state.n_rounds * self.period < EARLY_STEPS, DEAD, 0.0)
        squared_loss = energy.sum() * divide(state.loss.clip(0), state.size)
        fresh, replaced = replace_weakest(model, energy, squared_loss, data, share, codes.now)
        fresh, small = lifted(model, fresh), 0.01 * codes.now.max(axis=1, keepdims=True)
        state = state._replace(
            model=model,
            atoms=_Factor(*(jnp.where(replaced[:, None], fresh, factor) for factor in atoms)),
            codes=_Factor(*(jnp.where(replaced[None], small, factor) for factor in codes)),
            energy=energy,
            n_rounds=state.n_rounds + 1,
        )
        done = state.gain <= negligible_gain(tol, state.loss.clip(0), state.size)
        return Review(state, state.loss, done & ~replaced.any())

    def model(self, state: _State) -> Dictionary:
        return self.method._finish(state.model, state.energy)


class RunningRatio(Rule):
    """The online form: codes are solved for, and atoms follow running means of the same ratio."""

    def code(
        self, model: Dictionary, data: Data, codes: Array | None, accuracy: Array | float
    ) -> tuple[Array, Statistics]:
        atoms, penalty, tol = model.components, model.penalty, jnp.sqrt(accuracy) / 10

        def visit(shares: Array, rows: Rows) -> tuple[Array, Statistics]:
            z = find_codes(rows, atoms, penalty, Plan(model.beta), tol, jnp.int32(100)).codes
            up, down, misfit = _forces_on_atoms(rows, z, atoms, shares, model.beta)
            loss = misfit + jnp.sum(shares * jax.vmap(penalty.value)(z))
            # A penalty would have the atoms grow, and their unit length resists.
            down += row_dot(up - down, atoms).clip(0) * atoms
            return z, Statistics(matmul(z.T * shares[None], z), up - down, loss, 0 * loss, down)

        return sweep(visit, data.shares, Rows(data.X, data.mask))

    def first_extra(self, model: Dictionary, data: Data, is_fitted: bool) -> Array:
        return jnp.zeros_like(model.components)

    def move(
        self, model: Dictionary, memory: Memory, data: Data, found: Statistics
    ) -> tuple[Array, Array]:
        assert found.push is not None
        usual = jnp.where(memory.extra > 0, 0.9 * memory.extra + 0.1 * found.push, found.push)
        up = jnp.maximum(usual + found.pull, usual / 2)
        moved = _multiply(_floored(model.components), up, usual, model.beta)[0]
        return model.constraint.project(moved), usual


def _sample(data: Data, size: int, key: PRNGKeyArray) -> Data:
    """Long rows are drawn more often and count less, so that a rare, strong cause is not missed."""
    squares = data.squared_lengths()
    usual = data.mean(squares)
    boosted = data._replace(weights=data.shares * (1 + divide(squares, usual)))
    sample = boosted.batch(size, key)
    return sample._replace(weights=sample.shares / (1 + divide(sample.squared_lengths(), usual)))


def _forces(
    rows: Rows, z: Array, atoms: Array, shares: Array, beta: float
) -> tuple[Any, Array | None, Array]:
    """The two signs of the gradient in the estimate, where None stands for ones; and the misfit."""
    if isinstance(rows.X, Sparse):  # under KL, the zeros need only the sum of the estimate
        lift = epsilon(z) ** 2
        ratios = rows.X.mapped(lambda x, y: x / (y + lift * x), z, atoms)
        logs = rows.X.mapped(lambda x, y: x * jnp.log(x / (y + lift * x)) - x, z, atoms)
        estimated = jnp.sum(matmul(shares, z) * atoms.sum(axis=1))
        return ratios, None, matmul(shares[None], logs).sum() + estimated
    x, mask, lift = divergence.prepare(rows.X, rows.mask, beta)
    y = matmul(z, atoms) + lift
    slope = observed(divergence.slope(y, beta), mask)
    misfit = jnp.sum(shares * row_sum(observed(divergence.value(x, y, beta), mask))[:, 0])
    return slope * x / y, None if beta == 1 and mask is None else slope, misfit


def _forces_on_atoms(
    rows: Rows, z: Array, atoms: Array, shares: Array, beta: float
) -> tuple[Array, Array, Array]:
    """The two signs of the gradient in the atoms, and the misfit."""
    (up, down, misfit), weighted = _forces(rows, z, atoms, shares, beta), z.T * shares[None]
    down = weighted.sum(axis=1, keepdims=True) if down is None else matmul(weighted, down)
    return matmul(weighted, up), down, misfit


def _multiply(factor: Array, up: Array, down: Array, beta: float) -> tuple[Array, Array]:
    """The update that lowers the loss, whose gradient is `down − up`, and each row's gain."""
    ratio = divide(up, down, 1)
    if not 1 <= beta <= 2:
        ratio **= 1 / (2 - beta) if beta < 1 else 1 / (beta - 1)
    moved = _floored(factor * ratio)
    return moved, row_sum(jnp.abs((moved - factor) * (up - down)))[:, 0]
