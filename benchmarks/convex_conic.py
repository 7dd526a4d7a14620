"""NMF, k-means and archetypes against scikit-learn and SPAMS."""

import functools
import warnings

import jax
import numpy as np
from harness import SAME, duration, header, main, one_blas_thread, race, row, time_to_reach, versus
from jobs import spams_archetypes
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF

import jaxcode as jc
from jaxcode.experiments.convex_conic import blurred, with_shifts

KEY = jax.random.key(2027)


@functools.cache
def data_sets():
    usps = jc.datasets.usps()
    sets = {
        "Samson": (jc.datasets.samson().X, 6),
        "face patches": (jc.images.sample_patches(jc.datasets.faces(), 40_000, 10, key=KEY), 20),
        "cars": (jc.datasets.cars().reshape(200, -1), 30),
        "USPS test": (usps.X_test, 16),
        "USPS threes": (usps.X_test[usps.y_test == 3], 5),
    }
    return {name: (np.ascontiguousarray(X, np.float32), k) for name, (X, k) in sets.items()}


def compare(title, make, peer, skip=(), **options):
    """Time the peer to its own end, and jaxcode to the loss of the peer's components."""
    header(
        title,
        "Shape, atoms",
        "First call",
        "Default fit",
        "Its loss / peer's",
        "To the peer's loss",
        "Peer",
    )
    for name, (X, k) in data_sets().items():
        if name in skip:
            continue

        def fit(steps=None, X=X, k=k):
            return jc.fit(make(k), X, key=KEY, max_steps=steps, **options)

        def score(model, X=X):
            return float(model.loss(X))

        calls = {
            "jaxcode": fit,
            "peer": functools.partial(peer, X, k),
            "alone": functools.partial(one_blas_thread, peer, X, k),
        }
        (ours, first, warm), *peers = race(calls, rounds=2).values()
        atoms, _, theirs = min(peers, key=lambda result: result[2])
        target = score(jc.Dictionary(np.float32(atoms), ours.model.penalty, beta=ours.model.beta))
        ratio = score(ours.model) / target
        seconds = time_to_reach(target * (1 + SAME), score, fit)[0] if ratio < 1 + SAME else np.inf
        shape = f"{X.shape[0]:,} x {X.shape[1]:,}, {k}"
        times = duration(seconds), versus(theirs, seconds) if seconds < np.inf else duration(theirs)
        row(name, shape, duration(first), duration(warm), f"{ratio:.4f}", *times)


def nmf():
    compare("NMF", jc.NMF, lambda X, k: NMF(k, random_state=0).fit(X).components_)


def kl():
    def peer(X, k):
        return NMF(k, solver="mu", beta_loss=1, random_state=0).fit(X).components_

    compare("KL-NMF", lambda k: jc.NMF(k, "kl"), peer)


def kmeans():
    def peer(X, k):
        return KMeans(k, n_init=10, random_state=0).fit(X).cluster_centers_

    compare("Ten k-means starts", jc.VQ, peer, restarts=10)


def archetypes():
    compare("Archetypes", jc.Archetypes, spams_archetypes, skip=["face patches"])


def choices():
    """Errors of convex classifiers over three folds of the USPS training set."""
    X, y, *_ = jc.datasets.usps()
    header("Blur", "Shifted copies", "Atoms", "Ensemble", f"Errors of {len(X) // 3 * 3:,}")
    settings = [(0, False, 100, 1), (0, False, 100, 3), (0.5, False, 100, 1), (0.75, False, 100, 1)]
    settings += [(1, False, 100, 1), (0.75, True, 100, 1), (0.75, True, 250, 1)]
    for blur, shift, k, ensemble in settings:
        digits, errors = blurred(X, blur), 0
        method = jc.ReconstructionClassifier(jc.Convex(k), ensemble=ensemble)
        for fold in range(3):
            train, held = np.split(
                np.roll(np.arange(len(X)), -fold * (len(X) // 3)), [-(len(X) // 3)]
            )
            rows, labels = (
                with_shifts(digits[train], y[train]) if shift else (digits[train], y[train])
            )
            model = jc.fit(
                method, rows, labels=labels, key=jax.random.key(fold), max_steps=12
            ).model
            errors += np.sum(model.predict(digits[held]) != y[held])
        row(blur, "yes" if shift else "no", k, ensemble, errors)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")
    main(nmf, kl, kmeans, archetypes, choices)
