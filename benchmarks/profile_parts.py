"""Where the time goes in the jobs that the peers win."""

from functools import partial

import jax
import numpy as np
from harness import duration, header, main, row, times
from jobs import KEY, details, pictures

import jaxcode as jc
from jaxcode.core import host
from jaxcode.core.linalg import row_grams
from jaxcode.encoders.pivoting import least_on_orthant


def warm(function, *arguments):
    jax.block_until_ready(function(*arguments))
    return duration(times(partial(function, *arguments))[2])


def products():
    header("Part", "Small", "Medium", "Large")
    sets = [pictures(size) for size in ("small", "medium", "large")]
    placed = [(jax.device_put(X), k) for X, k in sets]
    gram, project = jax.jit(lambda X: X.T @ X), jax.jit(lambda X, D: X @ D.T)
    row("Checking the input", *(warm(host.extremes, X) for X, _ in sets))
    row("A centred copy", *(warm(host.converted, X, X.dtype, X[:1]) for X, _ in sets))
    row("The product that encodes", *(warm(project, X, X[:k]) for X, k in placed))
    row("`XᵀX` in XLA", *(warm(gram, X) for X, _ in placed))
    row("`XᵀX` in BLAS, which uses its symmetry", *(warm(np.matmul, X.T, X) for X, _ in sets))
    row("Its eigenvectors", *(warm(jax.numpy.linalg.eigh, gram(X)) for X, _ in placed))
    row("A whole `PCA` fit of 16 x 4", warm(jc.fit, jc.PCA(2), sets[0][0][:16, 2:6]), "", "")


def lasso():
    names = "Atoms", "Nonzeros a row", "Steps a row", "A row's step", "One row", "A row of zeros"
    header("`SparseCoding`", *names)
    for size in ("small", "medium", "large"):
        X, k = details(size)
        model = jc.fit(jc.SparseCoding(k), X, key=KEY, max_steps=400).model
        found = jc.solve(X[:8192], model.components, model.penalty)
        used, steps = np.count_nonzero(found.codes, axis=1), np.asarray(found.n_steps)
        each = times(partial(model.encode, X[:8192]))[2] / steps.sum()
        typical = X[np.argsort(steps)[len(steps) // 2]]
        alone = (warm(jax.jit(model.encode), x) for x in (typical, 0 * typical))
        row(size.title(), k, f"{used.mean():.1f}", f"{steps.mean():.1f}", duration(each), *alone)


def newton():
    """The two main parts of a step, at the final codes, on as many rows as a cache holds."""
    header("KL codes", "Atoms", "Steps a row", "A row's step", "Its Hessian", "Its pivoting")
    for size in ("small", "medium", "large"):
        X, k = pictures(size)
        model = jc.fit(jc.NMF(k, "kl"), X, key=KEY).model
        X, atoms = jax.device_put(X[:4096]), model.components
        solve = jax.jit(partial(jc.solve, D=atoms, penalty=model.penalty, loss="kl"))
        found = solve(X)
        steps, x, z = np.asarray(found.n_steps), X[:128], found.codes[:128]
        y = (z @ atoms).clip(1e-6)
        hessian = partial(jax.jit(row_grams), atoms, (x + 0.03 * y) / y**2)
        pivoting = partial(jax.jit(least_on_orthant), hessian(), z.T, atoms @ (x / y - 1).T)
        parts = (duration(times(part)[2] / len(x)) for part in (hessian, pivoting))
        each = times(partial(solve, X))[2] / steps.sum()
        row(size.title(), k, f"{steps.mean():.1f}", duration(each), *parts)


def unmixing():
    header("Part", "Small", "Medium", "Large")
    sets = [pictures(size) for size in ("small", "medium", "large")]
    row("Whitening", *(warm(jc.whitening, X, k) for X, k in sets))
    fits = [partial(jc.fit, jc.ICA(k), X, key=KEY) for X, k in sets]
    row("With FastICA's opening and one step", *(warm(partial(fit, max_steps=1)) for fit in fits))
    row("The whole `ICA` fit", *map(warm, fits))


if __name__ == "__main__":
    main(products, unmixing, lasso, newton)
