"""Choosing sizes, many restarts, files, sparse matrices, and the traffic between devices."""

import json
import math
import re
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
from harness import clock, duration, header, main, one_blas_thread, race, row, versus
from jax.sharding import NamedSharding, PartitionSpec
from sklearn import cluster, decomposition

import jaxcode as jc
from jaxcode.core import loop

if "traffic" in sys.argv or not sys.argv[1:] and __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # before the first array

KEY = jax.random.key(2027)
CAP = 2**30


def parts(seed, k, n=300, d=40):
    rng = np.random.default_rng(seed)
    X = rng.gamma(0.8, size=(n, k)) @ rng.gamma(0.8, size=(k, d))
    return np.float32(np.maximum(X + 0.2 * X.std() * rng.normal(size=X.shape), 0))


def factors(seed, k, n=300, d=40):
    rng = np.random.default_rng(seed)
    return np.float32(rng.normal(size=(n, k)) @ rng.normal(size=(k, d)) + rng.normal(size=(n, d)))


def sizes():
    header("Method", "Sizes tried", "Planted size found")
    for make, planted, tried in (
        (jc.NMF, lambda i: (parts(900 + i, 3 + i % 6), 3 + i % 6), range(2, 12)),
        (jc.PCA, lambda i: (factors(900 + i, 3 + i % 6), 3 + i % 6), range(2, 12)),
        (
            jc.NonlinearFA,
            lambda i: (jc.datasets.gaussian_factors(key=jax.random.key(900 + i)).X, 5),
            range(3, 8),
        ),
    ):
        problems = map(planted, range(10))
        right = sum(jc.select(make, X, sizes=tried, key=KEY).best == k for X, k in problems)
        row(f"`{make.__name__}`", f"{tried[0]} to {tried[-1]}", f"{right} of 10")


def restarts():
    """Fifty random starts. Ours also weigh the rows at random, match the atoms, and fit again."""
    header("Data", "Shape, atoms", "First call", "Warm", "scikit-learn", "Median loss / peer's")
    for name, X, k in (
        ("Leukaemia", jc.datasets.leukaemia().X, 3),
        ("USPS test", jc.datasets.usps().X_test, 10),
        ("Samson", jc.datasets.samson().X, 4),
        ("Planted", parts(7, 8, 1000, 200), 10),
    ):

        def loop(count, X=X, k=k):
            make = partial(decomposition.NMF, k, init="random")
            return [make(random_state=seed).fit(X).components_ for seed in range(count)]

        ours = partial(jc.stability, jc.NMF(k), X, key=KEY)
        _, first, warm = race({"jaxcode": ours}, rounds=2)["jaxcode"]
        ways = loop, partial(one_blas_thread, loop)
        theirs, seconds = clock(partial(min(ways, key=lambda way: clock(partial(way, 3))[1]), 50))
        losses = [
            np.median([jc.Dictionary(atoms, jc.penalties.NonNegative()).loss(X) for atoms in found])
            for found in (ours(resample=False).matches, theirs)
        ]
        cells = duration(first), duration(warm), versus(seconds, warm)
        row(name, f"{len(X):,} x {X.shape[1]:,}, {k}", *cells, f"{losses[0] / losses[1]:.4f}")


def in_new_process(function, *arguments):
    """A function of this file that returns JSON. Its process reports its own peak memory."""
    call = f"import scale; print(scale.json.dumps(scale.{function.__name__}(*{arguments!r})))"
    command = [sys.executable, "-W", "ignore", "-c", call]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parent))


FILE_METHODS = {
    "SparseCoding": 32,
    "VQ": 16,
    "NMF": 8,
    "PCA": 8,
    "ICA": 8,
    "Autoencoder": 8,
}


def fit_file(path, name, capped):
    if capped:  # this limit counts the process's own memory, and not the pages of a mapped file
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    X = np.load(path, mmap_mode="r" if capped else None)
    fit = jc.fit(getattr(jc, name)(FILE_METHODS[name]), X, key=KEY)
    return float(fit.model.loss(np.array(X[::64]))), str(fit.status)


def files():
    header("Method", "Status, from the file", "Loss / that in memory")
    d, rng = 256, np.random.default_rng(0)
    n, atoms = 4 * CAP // (4 * d) + 2**16, np.float32(rng.gamma(0.5, size=(8, d)))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/rows.npy"
        X = np.lib.format.open_memmap(path, "w+", np.float32, (n, d))
        for i, block in enumerate(np.split(X, n // 2**16)):
            codes = rng.standard_exponential((len(block), 8), np.float32) ** 2
            codes[:, 8 * i * len(block) // n] *= 2  # so that no stretch of the file is typical
            block[:] = codes @ atoms + rng.random(block.shape, np.float32)
        X.flush()
        for name, k in FILE_METHODS.items():
            found, expected = (in_new_process(fit_file, path, name, cap) for cap in (True, False))
            ratio = f"{found[0] / expected[0]:.4f}"
            row(f"`{name}({k})`", found[1], ratio)


DOCUMENT_METHODS = {
    "NMF(20)": (jc.NMF(20), decomposition.NMF(20, random_state=0)),
    'NMF(20, "kl")': (
        jc.NMF(20, "kl"),
        decomposition.NMF(20, solver="mu", beta_loss=1, random_state=0),
    ),
    "VQ(20)": (jc.VQ(20), cluster.KMeans(20, random_state=0)),
    "PCA(20)": (jc.PCA(20), decomposition.PCA(20, random_state=0)),
}


def peak_of_a_fit(name):
    X = jc.datasets.documents().X
    jc.fit(DOCUMENT_METHODS[name][0], X, key=KEY).model.encode(X)
    return re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]


def documents():
    header("Method", "First call", "Warm", "scikit-learn", "Loss / peer's", "Whole process")
    X = jc.datasets.documents().X
    for name, (method, peer) in DOCUMENT_METHODS.items():
        calls = {
            "jaxcode": partial(jc.fit, method, X, key=KEY),
            "peer": partial(peer.fit, X),
            "alone": partial(one_blas_thread, peer.fit, X),
        }
        (fit, first, warm), *peers = race(calls, rounds=2).values()
        model = fit.model
        if isinstance(method, jc.PCA):
            left = model.total_variance - peer.explained_variance_.sum() * (1 - 1 / X.shape[0])
            theirs = left / 2
        else:
            atoms = getattr(peer, "components_", None)
            atoms = np.float32(peer.cluster_centers_ if atoms is None else atoms)
            theirs = jc.Dictionary(atoms, model.penalty, beta=model.beta).loss(X)
        peak = f"{int(in_new_process(peak_of_a_fit, name)) / 1000:.0f} MB"
        cells = duration(first), duration(warm), versus(min(p[2] for p in peers), warm)
        row(f"`{name}`", *cells, f"{model.loss(X) / theirs:.4f}", peak)


def traffic():
    """The messages between four devices, for 16 components of 100."""
    header("Method", "Messages in a round's program", "Numbers in all", "With 8x the rows")
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    layout, advance = NamedSharding(mesh, PartitionSpec("rows")), loop.advance
    for name in ("SparseCoding", "VQ", "NMF", "Convex", "PCA", "ICA", "RICA", "Autoencoder"):
        found = []

        def watched(learner, data, runs, found=found, **limits):
            program = jax.jit(lambda data, runs: advance(learner, data, runs, **limits))
            text = program.lower(data, runs).compile().as_text()
            messages = re.findall(r"= (.*?) (?:all-\w+|collective-permute|reduce-scatter)\(", text)
            shapes = re.findall(r"\[([\d,]*)\]", " ".join(messages))
            found.append((len(messages), sum(math.prod(json.loads(f"[{s}]")) for s in shapes)))
            return program(data, runs)

        loop.advance = watched
        for n in (8000, 64_000):
            X = jax.device_put(parts(0, 16, n, 100), layout)
            jc.fit(getattr(jc, name)(16), X, key=KEY, max_steps=1)
        row(f"`{name}`", found[0][0], f"{found[0][1]:,}", f"{found[1][1]:,}")


if __name__ == "__main__":
    main(sizes, restarts, files, documents, traffic)
