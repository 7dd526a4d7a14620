"""ICA beside scikit-learn's FastICA and python-picard: speed and accuracy."""

import warnings
from functools import partial

import jax
import numpy as np
from harness import clock, duration, header, main, one_blas_thread, race, row, versus
from jobs import stationarity
from picard import picard
from sklearn.decomposition import FastICA

import jaxcode as jc

STATIONARY = 1e-4
MOST_PEER_STEPS = 1000
warnings.filterwarnings("ignore", ".*did not converge")


def planted(n, k, seed, kinds=("laplace", "uniform")):
    rng = np.random.default_rng(seed)
    draw = {
        "laplace": lambda: rng.laplace(size=n),
        "uniform": lambda: rng.uniform(-1, 1, n),
        "student": lambda: rng.standard_t(5, n),
    }
    sources = np.stack([draw[kinds[i % len(kinds)]]() for i in range(k)], axis=1)
    mixing = rng.normal(size=(k, k))
    return (sources @ mixing).astype(np.float32), mixing


def fastica(X, k, seed, steps):
    options = {"max_iter": steps, "tol": 0, "random_state": seed, "whiten_solver": "eigh"}
    return FastICA(k, **options).fit(X)


def fastica_steps(X, k, seed):
    """How many steps FastICA needs. Its own test watches the size of a step, not the gradient."""
    first = fastica(X, k, seed, 1)
    white = (X - first.mean_) @ first.whitening_.T * np.float32(len(X) ** 0.5)
    W, steps = first.components_ @ np.linalg.pinv(first.whitening_), 1
    while steps < MOST_PEER_STEPS and (
        steps == 1 or stationarity(white @ W.T.astype(np.float32)) > STATIONARY
    ):
        more = 1 + steps // 20
        W = FastICA(whiten=False, w_init=W, max_iter=more, tol=0).fit(white).components_
        steps += more
    return steps


def compare(name, X, k, n_seeds, rounds):
    """Medians over seeds, since each solver's steps vary with its start."""
    times, unfinished = [], 0
    for seed in range(n_seeds):
        ours = partial(jc.fit, jc.ICA(k), X, key=jax.random.key(seed))
        calls = {"jaxcode": partial(ours, tol=STATIONARY), "jaxcode default": ours}
        found = race(calls, rounds=rounds)
        assert found["jaxcode default"][0].converged
        assert stationarity(found["jaxcode"][0].model.encode(X)) <= 1.05 * STATIONARY

        steps = fastica_steps(X, k, seed)
        unfinished += steps >= MOST_PEER_STEPS
        short = partial(fastica, X, k, seed, min(steps, 10))
        alone = clock(partial(one_blas_thread, short))[1] < clock(short)[1]
        theirs = partial(fastica, X, k, seed, steps)
        theirs = partial(one_blas_thread, theirs) if alone else theirs
        options = {"n_components": k, "tol": STATIONARY, "random_state": seed}
        peers = [theirs, partial(picard, X.T, max_iter=MOST_PEER_STEPS, **options)]
        peers = [min(clock(call)[1] for _ in range(rounds)) for call in peers]
        times.append([found["jaxcode"][2], found["jaxcode default"][2], *peers])
        if seed == 0:
            first = found["jaxcode"][1]
    warm, default, *peers = np.median(times, axis=0)
    note = f"; {unfinished} of {n_seeds} cut off" if unfinished else ""
    cells = versus(peers[0], warm) + note, versus(peers[1], warm)
    row(name, duration(warm), duration(first), duration(default), *cells)


def speed():
    header("Data", "jaxcode", "First call", "At the default `tol`, 1e-5", "FastICA", "picard")
    compare("Foetal ECG, 2,500 x 8", jc.datasets.foetal_ecg().X, 8, 7, 3)
    compare("EEG, 30,504 x 32", jc.datasets.eeg().X, 32, 7, 3)
    X = jc.images.sample_patches(jc.datasets.natural(), 50_000, 12, key=jax.random.key(11))
    compare("Patches, 50,000 x 144, 100 components", X, 100, 3, 1)
    compare("Planted, 1,000,000 x 64", planted(1_000_000, 64, 11)[0], 64, 3, 1)


def accuracy():
    """The mean Amari distance over ten mixtures."""
    header("Sources", "jaxcode", "FastICA", "picard", "jaxcode, free", "picard, free")
    for kinds, n, k in (
        (("laplace",), 5000, 10),
        (("laplace", "uniform"), 5000, 10),
        (("student", "uniform", "laplace"), 20_000, 30),
    ):
        distances = []
        for seed in range(10):
            X, mixing = planted(n, k, seed, kinds)
            key = jax.random.key(seed)
            ours, theirs = [], []
            for orthogonal in (True, False):
                ours.append(jc.fit(jc.ICA(orthogonal=orthogonal), X, key=key).model.components)
                K, W, _ = picard(X.T.astype(float), ortho=orthogonal, extended=True, random_state=0)
                theirs.append(np.linalg.inv(W @ K).T)
            fast = FastICA(random_state=seed).fit(X).mixing_.T
            found = ours[0], fast, theirs[0], ours[1], theirs[1]
            distances.append([jc.metrics.amari(components, mixing) for components in found])
        row(f"{k} {', '.join(kinds)}; {n:,} rows", *(f"{d:.5f}" for d in np.mean(distances, 0)))


if __name__ == "__main__":
    main(speed, accuracy)
