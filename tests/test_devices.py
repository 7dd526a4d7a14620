"""Rows sharded over devices, and over processes."""

import math
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import CASES, DISTINCT, KEY, D, K, assert_close, mixtures, samples, variants
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxcode as jc

N = 2400
AXES = {"automatic": AxisType.Auto, "explicit": AxisType.Explicit}
QUICK = ["sparse", "vq", "pca", "ica"]
NAMES = QUICK + variants(*(name for name in DISTINCT if name not in QUICK))


def mesh_of(kind, shape=(4,)):
    names = ("data", "model")[: len(shape)]
    return jax.make_mesh(shape, names, (AXES[kind],) * len(shape), devices=jax.devices("cpu"))


def by_rows(array, mesh, axis="data"):
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(axis)))


def collectives(compiled):
    """The kind and the largest size of each operation that crosses devices."""
    pattern = r"= (.*?) (all-\w+|collective-permute|reduce-scatter)(?:-start)?\("
    for shapes, kind in re.findall(pattern, compiled.as_text()):
        for shape in re.findall(r"f32\[([\d,]*)\]", shapes):  # the others number the rows
            yield kind, math.prod(int(size) for size in shape.split(",") if size)


def assert_same_fit(case, found, expected, X):
    assert found.converged
    if case.unique:
        assert_close(found.model.components, expected.model.components, 5e-3)
    errors = [float(np.mean((fit.model.reconstruct(X) - X) ** 2)) for fit in (found, expected)]
    assert errors[0] == pytest.approx(
        errors[1], rel=1e-3 if case.unique else 0.2, abs=1e-3 * float(X.var())
    )


@pytest.mark.parametrize("name", NAMES)
def test_any_number_of_rows_gives_the_one_device_fit(name):
    case = CASES[name]
    X = case.samples(n=1203)
    rows = jc.shard(X, mesh=mesh_of("explicit"))
    fit = case.fit(rows)
    assert_same_fit(case, fit, case.fit(X), X)
    codes = fit.model.encode(rows)
    assert codes.sharding.shard_shape(codes.shape) == (301, K)
    assert_close(rows.own(codes), fit.model.encode(X), 5e-3)
    assert_close(fit.model.loss(rows), fit.model.loss(X))
    assert_close(rows.own(fit.model.decode(codes)), fit.model.reconstruct(X), 5e-3)


@pytest.mark.parametrize("name", NAMES)
def test_no_rows_cross_devices(name):
    case, n = CASES[name], 40_000
    mesh = mesh_of("explicit" if name in ("vq", "ica", "nmf-kl", "lococode") else "automatic")

    def everything(X, weights):
        model = jc.fit(
            case.make(K), X, weights=weights, key=KEY, max_steps=50, **case.options
        ).model
        return model.loss(X), model.reconstruct(X)

    layout = NamedSharding(mesh, PartitionSpec("data"))
    shapes = (jax.ShapeDtypeStruct(shape, "float32", sharding=layout) for shape in ((n, D), (n,)))
    crossing = list(collectives(jax.jit(everything).lower(*shapes).compile()))
    assert "all-reduce" in dict(crossing)
    assert max([size for kind, size in crossing if kind != "all-reduce"], default=0) <= 64
    # The most that crosses is the sample from which some methods choose their start.
    starts_from_sample = name in ("vq", "convex", "archetypes", "nfa", "nifa")
    assert max(size for _, size in crossing) <= (2048 * D if starts_from_sample else 200)


@pytest.mark.slow
def test_a_start_from_a_sample_leaves_tall_rows_on_their_devices():
    rng = np.random.default_rng(0)
    X = np.float32(rng.poisson(rng.gamma(0.5, 5, (40_000, K)) @ rng.gamma(0.3, 1, (K, 64))))
    rows = by_rows(X, mesh_of("automatic"))
    fit = jax.jit(lambda X: jc.fit(jc.NMF(K, "kl"), X, key=KEY).model.components)
    compiled = fit.lower(rows).compile()
    assert max(size for _, size in collectives(compiled)) <= 64 * 64
    assert_close(compiled(rows), fit(X), 5e-3)


@pytest.mark.parametrize("name", CASES)
def test_every_method_can_be_traced_on_sharded_rows(name):
    # JAX fails to broadcast some arrays that a function of a device's rows closes over.
    case, layout = CASES[name], NamedSharding(mesh_of("automatic"), PartitionSpec("data"))

    def codes(X, mask):
        return case.fit(X, mask=mask).model.encode(X, mask=mask)

    X, seen = (jax.ShapeDtypeStruct((N, D), dtype, sharding=layout) for dtype in ("f4", bool))
    for mask in (None, seen) if case.masks and name in DISTINCT else (None,):
        assert jax.jit(codes).trace(X, mask).out_info.shape == (N, K)


@pytest.mark.parametrize(
    ("kind", "in_context"),
    [("explicit", True), *variants(("explicit", False), ("automatic", True), ("automatic", False))],
)
def test_eager_jitted_and_online_calls_take_either_kind_of_axes(kind, in_context):
    X, mesh, method = samples(n=N), mesh_of(kind), jc.NMF(K)
    mask = np.random.default_rng(0).random(X.shape) < 0.9
    expected = jc.fit(method, X, mask=mask, key=KEY).model
    stepped = method.model(method.step(method.init(X, key=KEY), X)[0])
    slope = jax.grad(lambda model: model.encode(X).sum())(expected).components
    with jax.set_mesh(mesh if in_context else None):
        key, rows, seen = jax.random.key(0), by_rows(X, mesh), by_rows(mask, mesh)
        eager = jc.fit(method, rows, mask=seen, key=key).model
        jitted = jax.jit(lambda X, mask: jc.fit(method, X, mask=mask, key=key).model)(rows, seen)
        online = method.model(method.step(method.init(rows, key=key), rows)[0])
        found = jax.jit(jax.grad(lambda model, X: model.encode(X).sum()))(expected, rows)
    assert_close(eager.components, expected.components)
    assert_close(jitted.components, expected.components)
    assert_close(online.components, stepped.components)
    assert_close(found.components, slope, 1e-2)


def test_a_mesh_may_have_other_axes_and_wide_rows():
    X = np.asarray(jax.random.normal(KEY, (24, 3))) @ np.asarray(jax.random.normal(KEY, (3, 80)))
    found = jc.fit(jc.PCA(3), by_rows(X, mesh_of("explicit", (2, 2)), "model")).model
    assert_close(found.components, jc.fit(jc.PCA(3), X).model.components)


@pytest.mark.slow
def test_very_uneven_weights_still_count():
    X = np.concatenate([samples(n=N // 4), 3 - samples(1, n=3 * N // 4)])
    weights = np.where(np.arange(N) < N // 4, 1.0, 1e-3)
    options = {"key": KEY, "batch_size": 256}
    found = jc.fit(jc.VQ(K), jc.shard(X, weights=weights), **options).model
    expected = jc.fit(jc.VQ(K), X, weights=weights, **options).model
    assert found.loss(X, weights=weights) < 1.02 * expected.loss(X, weights=weights)


@pytest.mark.slow
def test_a_classifier_takes_sharded_rows():
    X = np.concatenate([mixtures(0, 101), mixtures(1, 102)])
    labels, method = np.repeat(["a", "b"], [101, 102]), jc.ReconstructionClassifier(jc.PCA(K))
    rows = jc.shard(X)
    found, expected = (jc.fit(method, x, labels=labels, key=KEY).model for x in (rows, X))
    assert_close(rows.own(found.errors(rows)), expected.errors(X))


def test_bad_rows_are_refused():
    X = samples()
    with pytest.raises(ValueError, match="pass those to shard"):
        jc.fit(jc.PCA(2), jc.shard(X), weights=np.ones(len(X)))
    X[7, 1] = np.nan
    for call in (jc.shard, lambda X: jc.fit(jc.PCA(2), by_rows(X, mesh_of("explicit")))):
        with pytest.raises(ValueError, match=r"X\[7, 1\] is nan"):
            call(X)


@pytest.mark.slow
def test_two_processes_that_each_hold_their_own_rows(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    X = samples(n=1501)
    for rank, rows in enumerate(np.split(X, [900])):
        np.save(tmp_path / f"rows{rank}.npy", rows)
    script = Path(__file__).with_name("one_of_two_processes.py")
    workers = [
        subprocess.Popen([sys.executable, script, address, str(rank)], cwd=tmp_path)
        for rank in range(2)
    ]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for method in (jc.PCA(K), jc.NMF(K), jc.SparseCoding(K)):
        name, expected = type(method).__name__, jc.fit(method, X, key=KEY).model
        for rank in range(2):
            found = jc.load(tmp_path / f"{name}{rank}.npz")
            assert_close(found.components, expected.components, 5e-3)
        codes = np.concatenate([np.load(tmp_path / f"{name}{rank}.npy") for rank in range(2)])
        assert_close(codes, expected.encode(X), 1e-2)
