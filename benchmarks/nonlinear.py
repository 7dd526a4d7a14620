"""Nonlinear factor analysis: the default solver against Adam, error bars, and many rows."""

from functools import partial

import jax
import numpy as np
import optax
from harness import clock, duration, header, main, row, versus

import jaxcode as jc

KEY = jax.random.key(0)
RATES = 0.003, 0.01, 0.03


def solver():
    """Adam's rate is tuned on each data set, and halves when it stalls."""
    header("Generator", "Adam's cost", "Ours there", "7,500 Adam steps", "Whole fit", "Its cost")
    adams = [jc.NonlinearIFA(8, optimizer=optax.adam(rate)) for rate in RATES]
    for seed in range(2):
        X = jc.datasets.independent_factors(key=jax.random.key(400 + seed)).X
        runs = []
        for method in adams:
            jc.fit(method, X, key=KEY, max_steps=1)
            fit, seconds = clock(partial(jc.fit, method, X, key=KEY, max_steps=7500, tol=0))
            runs.append((float(fit.history[-1]), seconds))
        target, theirs = min(runs)
        ours = partial(jc.fit, jc.NonlinearIFA(8), X, key=KEY)
        history = np.asarray(ours().history)
        reached = np.flatnonzero(history <= target)
        warm = clock(partial(ours, max_steps=reached[0] + 1))[1] if len(reached) else np.inf
        whole = duration(clock(ours)[1]), f"{history[-1]:.2f}"
        row(seed, f"{target:.2f}", duration(warm), versus(theirs, warm), *whole)


def intervals():
    """A fifth of the entries is hidden from the fit."""
    header("Generator", "Covered by 90% intervals", "Noise found")
    for seed in range(5):
        X = jc.datasets.independent_factors(key=jax.random.key(500 + seed)).X
        mask = np.random.default_rng(seed).random(X.shape) < 0.8
        model = jc.fit(jc.NonlinearIFA(8), X, key=KEY, mask=mask).model
        mean, variance = model.impute(X, mask=mask)
        covered = np.abs(mean - X) < 1.645 * np.sqrt(variance)
        row(seed, f"{covered[~mask].mean():.1%}", f"{model.noise_std.mean():.3f}")


def many_rows():
    header("Rows", "SNR", "Fit, with compilation", "Encoding 10,000 rows")
    X, sources, _ = jc.datasets.independent_factors(100_000, key=jax.random.key(600))
    fit, seconds = clock(partial(jc.fit, jc.NonlinearIFA(8), X, key=KEY))
    snr = jc.metrics.source_snr(fit.model.encode(X[:10_000]), sources[:10_000])
    encoding = clock(partial(fit.model.encode, X[:10_000]))[1]
    row("100,000", f"{snr:.1f} dB", duration(seconds), duration(encoding))


if __name__ == "__main__":
    main(solver, intervals, many_rows)
