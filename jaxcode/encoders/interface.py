"""`encode` and `solve`: input checks around the compiled solvers."""

import warnings
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from jaxcode.core import arguments, checks, divergence, inputs, sparse, streams, transfers
from jaxcode.core.chunks import ALL, map_rows
from jaxcode.core.lazy import is_lazy
from jaxcode.core.status import ConvergenceWarning
from jaxcode.core.trees import cast, compiled, compiled_rows, is_eager, is_hidden, is_traced
from jaxcode.encoders.implicit import differentiable_codes
from jaxcode.encoders.problem import Plan, Rows, Solution
from jaxcode.encoders.reduced import by_used_features, in_span
from jaxcode.penalties import Penalty, keeps_nonnegative

TOL = 1e-4
MAX_STEPS = 20_000


def solve(
    X: ArrayLike,
    D: ArrayLike,
    penalty: Penalty,
    *,
    loss: float | str = "squared",
    mask: ArrayLike | None = None,
    tol: ArrayLike = TOL,
    max_steps: int = MAX_STEPS,
) -> Solution:
    """Minimise `½‖x − zD‖² + penalty(z)` for each row `x`, and report how well that went.

    Args:
        X: samples, `(n, d)`, or one sample, `(d,)`. They may be sparse, mapped or sharded.
        D: atoms, `(k, d)`, of any lengths.
        penalty: one of `jaxcode.penalties`, or your own.
        loss: `"kl"`, `"itakura-saito"` or any β, to use a beta divergence for the squared error.
            Data, atoms and codes must then be nonnegative.
        mask: true where `X` is observed. Only those entries count.
        tol: for the built-in convex penalties, the duality gap as a share of the objective;
            for the others, the proximal-gradient residual relative to the sample and its code.
        max_steps: the most steps for any one row.

    The codes are differentiable in `X`, `D` and the penalty's settings.
    """
    atoms = checks.matrix(D, "D", "n_atoms, n_features")
    if inputs.needs_blocks(X, (atoms, penalty, tol)):
        options: Any = {"loss": loss, "tol": tol, "max_steps": max_steps}
        return inputs.in_blocks(lambda x, m: solve(x, atoms, penalty, mask=m, **options), X, mask)
    X, data, lone = inputs.rows_like(X, mask, atoms)
    check_penalty(penalty, len(atoms))
    beta = divergence.parse(loss)
    if beta != divergence.SQUARED:
        entries = X if is_lazy(data.X) else data.X
        checks.nonnegative(entries, "X", data.mask, "this loss needs nonnegative data")
        checks.nonnegative(atoms, "D", None, "this loss needs nonnegative atoms")
        if not keeps_nonnegative(penalty):
            raise ValueError(
                f"loss={loss!r} needs the penalty NonNegative(), or L1 or ElasticNet with "
                "nonnegative=True."
            )
    tol, steps = arguments.number(tol, "tol"), np.int32(arguments.count(max_steps, "max_steps"))
    rows, plan = Rows(data.X, data.mask), Plan(beta)
    # The smaller problems have the same codes, but not the same derivatives.
    if is_lazy(rows.X) and not is_traced(atoms):
        if beta == 1 and sparse.is_scipy(X) and is_eager(penalty):
            solver = partial(_solve, penalty=penalty, tol=tol, max_steps=steps, plan=plan)
            return by_used_features(solver, X, atoms, data.X.dtype)
        if beta == divergence.SQUARED and len(atoms) < atoms.shape[1]:
            rows, atoms = _in_span(rows, atoms, penalty)
    if transfers.can_prefetch(rows.X, (rows, atoms, penalty, tol)):
        return transfers.map_prefetched(
            lambda rows: _solve(rows, atoms, penalty, tol, steps, plan), rows
        )
    if not is_lazy(rows.X) and streams.can_stream(rows.X, (rows, atoms, penalty, tol)):
        atoms, penalty, tol = cast((atoms, penalty, tol), np.float32)
        plan = Plan(beta, one_core=True)
        return streams.stream_rows(
            lambda rows: _solve(rows, atoms, penalty, tol, steps, plan), rows
        )
    return _solve(rows, atoms, penalty, tol, steps, plan, lone)


def encode(
    X: ArrayLike,
    D: ArrayLike,
    penalty: Penalty,
    *,
    loss: float | str = "squared",
    mask: ArrayLike | None = None,
    tol: ArrayLike = TOL,
    max_steps: int = MAX_STEPS,
) -> Float[Array, "*n k"]:
    """The codes of `solve`. An eager call warns if any has not converged."""
    return codes_of(solve(X, D, penalty, loss=loss, mask=mask, tol=tol, max_steps=max_steps))


def codes_of(solution: Solution) -> Float[Array, "*n k"]:
    """The codes, after a warning to the caller's caller if any has not converged."""
    if not is_hidden(solution.converged):
        converged = np.asarray(solution.converged)
        if not converged.all():
            warnings.warn(
                f"{np.sum(~converged)} of {converged.size} codes did not converge; raise "
                "max_steps or tol, or call jaxcode.solve to see which.",
                ConvergenceWarning,
                stacklevel=3,
            )
    return solution.codes


def check_penalty(penalty: Any, n_atoms: int) -> None:
    """Refuse anything but a penalty that suits `n_atoms` atoms."""
    if not isinstance(penalty, Penalty):
        raise ValueError(
            f"penalty must be a Penalty, such as jaxcode.penalties.L1(0.1), not {penalty!r}."
        )
    penalty.check_size(n_atoms)


@compiled
def _in_span(rows: Rows, D: Array, penalty: Penalty) -> tuple[Rows, Array]:
    return in_span(rows, cast(D, rows.X.dtype), penalty)


@compiled_rows(0)
def _solve(
    rows: Rows, D: Array, penalty: Penalty, tol: Any, max_steps: Any, plan: Plan, lone: bool = False
) -> Solution:
    D, penalty, tol = cast((D, penalty, tol), rows.X.dtype)
    solver = Partial(
        differentiable_codes, D=D, penalty=penalty, plan=plan, tol=tol, max_steps=max_steps
    )
    solution = map_rows(solver, rows, chunk=ALL)
    return jax.tree.map(lambda leaf: leaf[0], solution) if lone else solution
