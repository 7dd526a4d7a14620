"""Sparse coding against SPAMS and scikit-learn, in float32, on whitened natural patches."""

import functools
import os
import time
import warnings

import jax
import numpy as np
import spams
from harness import clock, duration, header, main, race, row, time_to_reach, versus
from sklearn.decomposition import MiniBatchDictionaryLearning, sparse_encode

import jaxcode as jc

CORES = os.cpu_count()
WEIGHT = 0.3
LASSO = jc.penalties.L1(WEIGHT)
KEY = jax.random.key(2027)


@functools.cache
def patches(size, n, seed):
    scenes = jc.images.whiten(jc.datasets.natural())
    return jc.images.sample_patches(scenes, n, size, key=jax.random.key(seed))


@functools.cache
def atoms(size, k):
    fit = jc.fit(jc.SparseCoding(k, LASSO), patches(size, 200_000, 11), key=KEY, max_steps=400)
    return np.asarray(fit.model.components)


def objectives(X, Z, D, weight=WEIGHT):
    Z = np.asarray(Z.T.toarray() if hasattr(Z, "toarray") else Z, float)
    return np.sum((X - Z @ D) ** 2, axis=1) / 2 + weight * np.abs(Z).sum(axis=1)


def lasso_calls(X, D, weight):
    penalty = jc.penalties.L1(weight)
    calls = {
        "jaxcode": lambda: jc.encode(X, D, penalty),
        "spams": lambda: spams.lasso(X.T, D=D.T, lambda1=weight, numThreads=CORES),
    }
    if len(X) <= 4096:
        for algorithm in ("lasso_cd", "lasso_lars")[: 2 if len(X) <= 100 else 1]:
            for jobs in (1, CORES):
                calls[f"sklearn {algorithm} {jobs}"] = functools.partial(
                    sparse_encode, X, D, algorithm=algorithm, alpha=weight, n_jobs=jobs
                )
    return calls


def best_scikit_learn(results, ours):
    times = [best for name, (_, _, best) in results.items() if name.startswith("sklearn")]
    return versus(min(times), ours) if times else "not run"


def lasso():
    header(
        "Patch",
        "Atoms",
        "Nonzeros",
        "Rows",
        "First call",
        "Warm",
        "`spams.lasso`",
        "`sparse_encode`",
        "Worst excess",
    )
    for size, k, weight in [(16, 256, WEIGHT), (16, 512, WEIGHT), (8, 256, 0.4)]:
        D = atoms(size, k)
        for n in (1, 100, 4096, 100_000):
            X = patches(size, 100_000, 12)[:n]
            results = race(lasso_calls(X, D, weight), rounds=7 if n <= 4096 else 2)
            Z, first, ours = results["jaxcode"]
            exact = objectives(X, results["spams"][0], D, weight)
            excess = np.max(objectives(X, Z, D, weight) / exact - 1)
            row(
                f"{size}x{size}",
                k,
                f"{np.count_nonzero(Z) / n:.0f}",
                f"{n:,}",
                duration(first),
                duration(ours),
                versus(results["spams"][2], ours),
                best_scikit_learn(results, ours),
                f"{max(excess, 0):.0e}",
            )


def pursuit():
    header("Atoms", "Nonzeros", "Rows", "First call", "Warm", "`spams.omp`", "`sparse_encode`")
    for k, nonzeros in [(256, 10), (512, 30)]:
        X, D = patches(16, 100_000, 12)[:4096], atoms(16, k)
        calls = {
            "jaxcode": functools.partial(jc.encode, X, D, jc.penalties.TopK(nonzeros)),
            "spams": functools.partial(spams.omp, X.T, D.T, L=nonzeros, numThreads=CORES),
        }
        for jobs in (1, CORES):
            calls[f"sklearn {jobs}"] = functools.partial(
                sparse_encode, X, D, algorithm="omp", n_nonzero_coefs=nonzeros, n_jobs=jobs
            )
        results = race(calls)
        _, first, ours = results["jaxcode"]
        peers = versus(results["spams"][2], ours), best_scikit_learn(results, ours)
        row(k, nonzeros, f"{len(X):,}", duration(first), duration(ours), *peers)


def learning():
    X, held_out = patches(16, 200_000, 11), patches(16, 100_000, 12)[:8192]

    def train_dl(batch):
        options = {"lambda1": WEIGHT, "numThreads": CORES, "verbose": False}
        return spams.trainDL(X.T, K=256, batchsize=batch, iter=len(X) // batch, **options).T

    def scikit_learn():
        learner = MiniBatchDictionaryLearning(
            256, alpha=WEIGHT, batch_size=512, fit_algorithm="cd", max_iter=1, random_state=0
        )
        return learner.set_params(tol=0, max_no_improvement=None).fit(X).components_

    def fit(steps=None):
        return jc.fit(jc.SparseCoding(256, LASSO), X, key=KEY, max_steps=steps)

    def score(model):
        return float(model.loss(held_out))

    peers = {f"`spams.trainDL`, batches of {b}": functools.partial(train_dl, b) for b in (128, 512)}
    peers["`MiniBatchDictionaryLearning`"] = scikit_learn
    header("Peer, after 200,000 samples", "Held-out loss", "jaxcode reaches it in", "Peer's time")
    for name, peer in peers.items():
        D, theirs = clock(peer)
        target = score(jc.Dictionary(np.float32(D), LASSO))
        ours, steps = time_to_reach(target, score, fit)
        row(name, f"{target:.3f}", f"{duration(ours)} ({steps} steps)", versus(theirs, ours))
    result, seconds = clock(fit)
    row("jaxcode, run to its plateau", f"{score(result.model):.3f}", duration(seconds), "")


def scaling():
    """Working memory is what XLA reserves for temporaries, beside the input and the output."""
    D = atoms(8, 256)
    method = jc.SparseCoding(128)
    header(
        "Rows",
        "Default fit",
        "Compiling it",
        "Its working memory",
        "`encode`",
        "Its working memory",
    )
    for n in (10_000, 100_000, 1_000_000):
        X = jax.device_put(patches(8, 1_000_000, 13)[:n])
        jax.clear_caches()
        began = time.perf_counter()
        jc.fit(method, X, key=KEY, max_steps=1)
        compiling = time.perf_counter() - began
        cells = [
            duration(clock(functools.partial(jc.fit, method, X, key=KEY))[1]),
            duration(compiling),
        ]
        fit = jax.jit(lambda X: jc.fit(method, X, key=KEY).model).lower(X).compile()
        encode = jax.jit(lambda X: jc.encode(X, D, LASSO)).lower(X).compile()
        seconds = race({"jaxcode": functools.partial(encode, X)}, rounds=1)["jaxcode"][2]
        sizes = [f"{p.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB" for p in (fit, encode)]
        row(f"{n:,}", *cells, sizes[0], duration(seconds), sizes[1])


def recovery():
    header("Samples", "Atoms recovered, mean of 10 problems", "Worst problem")
    for n in (1000, 1500, 10_000):
        shares = []
        for key in jax.random.split(KEY, (10, 2)):
            X, true, _ = jc.datasets.planted_dictionary(n, 20, 50, 3, snr_db=20, key=key[0])
            found = jc.fit(jc.SparseCoding(50), X, key=key[1]).model.components
            shares.append(np.mean(jc.metrics.match(found, true).cosine > 0.99))
        row(f"{n:,}", f"{np.mean(shares):.1%}", f"{min(shares):.0%}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")
    main(lasso, pursuit, learning, scaling, recovery)
