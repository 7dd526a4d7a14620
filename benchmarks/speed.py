"""The speed table: `fit` and `encode` for each method, through each interface, beside its peers."""

import ctypes
import math
import os
import platform
import re
import time
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from harness import SAME, duration, header, main, row, steps_to_reach, times, versus
from jobs import CASES, KEY, SIZES, objective
from threadpoolctl import threadpool_limits

import jaxcode as jc

ON_CPU = jax.default_backend() == "cpu"
COLUMNS = "First call", "Warm", "Peak memory", "Of matmul", "Peer", "Its time", "Loss / peer's"
# A peer's codes count if their objective is within this share of ours.
AS_GOOD = 1e-3
# A call that takes this many seconds is not repeated.
LONG = 15


class Peer(NamedTuple):
    name: str
    seconds: float
    score: float | None


@cache
def matmul_rate():
    """Floating-point operations a second, in a large float32 product."""
    a = jax.random.normal(KEY, (2048, 2048) if ON_CPU else (8192, 8192))
    product = jax.jit(partial(jax.numpy.matmul, precision="highest"))
    product(a, a).block_until_ready()  # a GPU takes seconds to choose its kernel
    return 2 * len(a) ** 3 / times(partial(product, a, a), 1.0)[2]


def machine():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(f"{p} {version(p)}" for p in ("jax", "scikit-learn", "spams-bin"))
    header("JAX device", "Processor", "Matrix products", "Software")
    row(
        jax.devices()[0].device_kind,
        f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores",
        f"{matmul_rate() / 1e9:.0f} GFLOP/s",
        f"Python {platform.python_version()}, {packages}",
    )


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of(call):
    """The result, its seconds, and how far resident memory rose. This needs Linux."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, began = status("VmRSS"), time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - began, status("VmHWM") - before


def report(label, call, work, peer=None, score=None, count=1):
    """Time a call from cold. `work` and `score` take its result; it does `count` jobs."""
    jax.clear_caches()
    result, first, peak = peak_of(call)
    result, warm, peak = peak_of(call) if first < LONG else (result, first, peak)
    warm = warm if warm > 1 else min(warm, times(call)[2])
    peer = peer(result) if callable(peer) else peer
    cells = ["", "", ""]
    if peer is not None:
        quality = "" if peer.score is None else f"{score(result) / peer.score:.4f}"
        quality = "its codes hold NaN" if peer.score != peer.score else quality
        cells = [peer.name, versus(count * peer.seconds, warm), quality]
    share = f"{count * work(result) / warm / matmul_rate():.1%}" if work else ""
    row(
        label,
        duration(first),
        duration(warm) * (first < LONG),
        f"{peak / 1e6:.0f} MB",
        share,
        *cells,
    )
    return result


def at_its_best(call):
    """A peer's result and time, with one BLAS thread or with all."""
    result, _, seconds = times(call)
    if seconds > 4:  # such work is large enough to use them all
        return result, seconds
    with threadpool_limits(1, "blas"):
        return result, min(seconds, times(call)[2])


def fits(case, X, k, mask, size):
    """Report the fits, and return our model and the peer's."""
    method, theirs, peer = case.make(k), None, None
    rows = case.batch(len(X))

    def fit(max_steps=None, key=KEY, X=X, mask=mask):
        return jc.fit(method, X, key=key, mask=mask, max_steps=max_steps)

    def work(fit):
        # The ICA methods step on whitened rows, which are narrower.
        weights = fit.model.unmixer if hasattr(fit.model, "unmixer") else fit.model.components
        return 4 * float(np.mean(fit.n_steps)) * rows * math.prod(weights.shape[-2:])

    def score(fit):
        return case.score(fit.model, X)

    def run_peer(ours):
        nonlocal theirs, peer
        if case.fit is not None and mask is None and size in case.fit_sizes:
            theirs, seconds = at_its_best(partial(case.fit, X, k, ours.model))
            peer = Peer(case.peer, seconds, case.peer_score(theirs, ours.model, X))
        return peer

    ours, steps = report("`fit`", fit, work, run_peer, score), None
    if peer is not None and ours.n_steps > 1 and score(ours) <= peer.score * (1 + SAME):
        steps = steps_to_reach(lambda n: score(fit(n)) <= peer.score * (1 + SAME), ours.n_steps)
        short = partial(fit, steps)
        seconds = times(short)[2]
        cells = peer.name, versus(peer.seconds, seconds), f"{score(short()) / peer.score:.4f}"
        row(
            f"to the peer's loss, {steps} steps",
            "",
            duration(seconds),
            "",
            "",
            *cells,
        )
    if size == "medium" and mask is None:
        one, peer = lambda key, X: fit(steps, key, X), peer and peer._replace(score=None)
        report("jitted", partial(jax.jit(one), KEY, X), work, peer)
        pair = partial(jax.jit(jax.vmap(one, (0, None))), jax.numpy.stack([KEY, KEY]), X)
        report("two, vmapped", pair, work, peer, count=2)
        adapter = jc.sklearn.Transformer(method, random_state=8, max_steps=steps)
        report("`jc.sklearn`", partial(adapter.fit, X), None, peer)
    return ours.model, theirs


def encodings(case, model, theirs, X, mask, size):
    is_solved = isinstance(model, jc.Dictionary) and case.make is not jc.Affine

    def work(codes):
        return 2 * codes.size * X.shape[1]

    def score(codes, X=X):
        return objective(model, X, codes, mask)

    def fastest(X):
        peers, ours = [], is_solved and score(model.encode(X, mask=mask), X)
        for name, call in case.encoders(theirs, model, X, mask).items():
            codes, seconds = at_its_best(call)
            peers.append(Peer(name, seconds, score(codes, X) if is_solved else None))
        good = [peer for peer in peers if not is_solved or peer.score <= ours * (1 + AS_GOOD)]
        return min(good or peers, key=lambda peer: peer.seconds, default=None)

    peer = fastest(X)
    report("`encode`", lambda: model.encode(X, mask=mask), work, peer, score)
    if size != "medium" or mask is not None:
        return
    peer, jitted = peer and peer._replace(score=None), jax.jit(model.encode)
    report("jitted", partial(jitted, X), work, peer)
    report("vmapped over rows", partial(jax.jit(jax.vmap(model.encode)), X), work, peer)
    adapter = jc.sklearn.Transformer(case.make(len(model.components)))
    adapter.model_, adapter._columns = model, None
    report("`jc.sklearn`", partial(adapter.transform, X), None, peer)
    x = X[1234:1235]
    peer = peer and fastest(x)._replace(score=None)
    report("`encode`, one row", lambda: model.encode(x), None, peer)
    report("jitted", partial(jitted, x), None, peer)


def block(case, size):
    """The rows for one method on one data set."""
    X, k = case.data("medium" if size == "masked" else size)
    mask, rng = None, np.random.default_rng(8)
    if size == "masked":
        mask = rng.permuted(np.broadcast_to(np.arange(X.shape[1]) % 4 > 0, X.shape), axis=1)
        mask = np.ascontiguousarray(mask)
    row(f"**{size.title()}: {len(X):,} x {X.shape[1]}, k = {k}**", *[""] * len(COLUMNS))
    encodings(case, *fits(case, X, k, mask, size), X, mask, size)


def table(case):
    header(f"On the {jax.default_backend().upper()}", *COLUMNS)
    for size in (*SIZES, "masked") if case.masks else SIZES:
        block(case, size)


if __name__ == "__main__":
    main(machine, **{name: partial(table, case) for name, case in CASES.items()})
