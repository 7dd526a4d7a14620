"""Every method and solver gives the CPU's answers on an accelerator: `pytest -m gpu`.

On a host without one, the CPU runs the accelerator's code paths.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, KEY, assert_close, assert_identical, has_accelerator, mixtures, samples
from scipy import sparse

import jaxcode as jc
from jaxcode.core import host, members, platforms, stored, transfers
from jaxcode.core.linalg import first_largest, matmul
from jaxcode.core.segments import sum_by_label
from jaxcode.core.sparse import pack
from jaxcode.core.trees import compiled, when
from jaxcode.penalties import (
    L1,
    ElasticNet,
    GroupL1,
    Log,
    NonNegative,
    OneHot,
    Simplex,
    SumToOne,
    TopK,
)

pytestmark = pytest.mark.gpu


def use_accelerator():
    if has_accelerator():
        return contextlib.nullcontext()
    return mock.patch.object(platforms, "get_default_platform", return_value="gpu")


def use_cpu():
    return jax.default_device(jax.devices("cpu")[0])


def run_on_both(call):
    """The results of `call` on the accelerator and on the CPU."""
    results = []
    for use_platform in (use_accelerator, use_cpu):
        with use_platform():
            results.append(jax.device_get(call()))
    return results


def compute_error(model, X, mask=None):
    return float(np.mean((model.reconstruct(X, mask=mask) - X) ** 2))


@pytest.mark.parametrize("name", CASES)
def test_batched_restarts_repeat_and_reach_the_cpus_loss(name):
    case = CASES[name]
    X = case.samples()
    with use_accelerator():
        fit = case.fit(X, restarts=2)
        assert_identical(case.fit(X, restarts=2), fit)
        estimate = fit.model.reconstruct(X)
    with use_cpu():
        model = jax.device_get(fit.model)
        assert_close(estimate, model.reconstruct(X), 1e-2)
        expected = case.fit(X).model
        if case.unique:
            assert model.loss(X) <= expected.loss(X) + 0.01 * abs(expected.loss(X))
        else:  # such fits also set the weights in their loss, so only errors compare
            assert compute_error(model, X) < compute_error(expected, X) + 0.02 * X.var(0).mean()
    assert fit.converged


MASK = np.random.default_rng(0).random((3000, 7)) < 0.9
WIDE = np.float32(mixtures(n=600) @ np.random.default_rng(0).normal(size=(7, 700)))
LEARNERS = {
    "vq-many-centres": (jc.VQ(70), samples(n=3000), None),
    "vq-masked": (jc.VQ(4), samples(n=3000), MASK),
    "nmf-fixed": (jc.NMF(4, fixed=np.ones(7)), samples(n=3000), None),
    "nmf-masked": (jc.NMF(4), samples(n=3000), MASK),
    "nmf-itakura-saito": (jc.NMF(4, "itakura-saito"), samples(n=3000), None),
    "sparse-coding-minibatch": (jc.SparseCoding(4), samples(n=20_000), None),
    "pca-masked": (jc.PCA(4), mixtures(n=3000), MASK),
    "pca-iterated": (jc.PCA(4), WIDE, None),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_other_learners_reach_the_cpus_loss(name):
    method, X, mask = LEARNERS[name]
    fits = run_on_both(lambda: jc.fit(method, X, mask=mask, key=KEY))
    with use_cpu():
        loss, expected = (fit.model.loss(X, mask=mask) for fit in fits)
    assert loss <= expected + 0.02 * abs(expected)


@pytest.mark.parametrize("method", [jc.NMF(4), jc.NMF(4, "kl"), jc.VQ(4), jc.PCA(4)], ids=type)
def test_a_sparse_fit_repeats_and_reaches_the_cpus_loss(method):
    dense = samples(n=500) * (samples(n=500) > 0.15)
    X = sparse.csr_array(dense)
    fit, expected = run_on_both(lambda: jc.fit(method, X, key=KEY))
    with use_accelerator():
        assert_identical(jc.fit(method, X, key=KEY), fit)
    with use_cpu():
        assert fit.model.loss(dense) <= 1.01 * expected.model.loss(dense)


def test_a_file_gives_the_cpus_loss(monkeypatch, tmp_path):
    monkeypatch.setattr(stored, "LARGE_BYTES", 2**16)
    np.save(tmp_path / "x.npy", X := samples(n=20_000))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")

    def fit_and_score():
        model = jc.fit(jc.VQ(4), mapped, key=KEY, restarts=2).model
        return np.mean((model.reconstruct(mapped) - X) ** 2)

    assert_close(*run_on_both(fit_and_score), 1e-2)


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("name", ["pca", "sparse"])
def test_prefetched_blocks_give_the_codes_of_one_call(monkeypatch, tmp_path, name, is_mapped):
    X = CASES[name].samples(n=1001)
    np.save(tmp_path / "x.npy", X)
    rows = np.load(tmp_path / "x.npy", mmap_mode="r") if is_mapped else X
    monkeypatch.setattr(stored, "LARGE_BYTES", 2**10)
    with use_accelerator():
        model = CASES[name].fit(CASES[name].samples()).model
        expected = model.encode(X)
        monkeypatch.setattr(transfers, "BLOCK_ENTRIES", 2**11)
        with mock.patch.object(transfers, "prefetch", wraps=transfers.prefetch) as prefetch:
            assert_close(model.encode(rows), expected)
    prefetch.assert_called_once()


def test_batched_classes_give_their_means():
    labels = np.repeat([0, 1, 2], [60, 30, 6])
    X = samples()
    method = jc.ReconstructionClassifier(jc.VQ(1))
    with use_accelerator():
        errors = jc.fit(method, X, labels=labels, key=KEY, restarts=2).model.errors(X)
    means = np.stack([X[labels == label].mean(axis=0) for label in range(3)])
    assert_close(errors, np.sum((X[:, None] - means) ** 2, axis=2) / 2, 1e-5)


@pytest.mark.filterwarnings("ignore::jaxcode.ConvergenceWarning")
def test_published_lococode_takes_the_cpus_steps():
    X = np.asarray(jc.datasets.bars(100, key=KEY).X)
    fits = run_on_both(lambda: jc.fit(jc.PublishedLococode(25), X, key=KEY, max_steps=3))
    assert_close(*(fit.history for fit in fits), 1e-2)


@pytest.mark.parametrize(
    ("atom_count", "penalty", "loss", "masked"),
    [
        (12, Simplex(), "squared", True),
        (12, SumToOne(), "squared", False),
        (48, L1(0.3), "squared", True),
        (48, NonNegative(), "squared", False),
        (200, L1(3.0), "squared", False),
        (200, ElasticNet(3.0, 1.0), "squared", True),
        (200, GroupL1(3.0, 4), "squared", False),
        (48, Log(0.3, 1.0), "squared", False),
        (5, OneHot(), "squared", False),
        (200, TopK(20), "squared", False),
        (200, TopK(5), "squared", True),
        (12, NonNegative(), "kl", False),
        (70, NonNegative(), "kl", False),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, jc.penalties.Penalty) else None,
)
def test_codes_reach_the_cpus_objective(atom_count, penalty, loss, masked):
    rng = np.random.default_rng(0)
    X, D = (np.float32(rng.normal(size=(count, 80))) for count in (1000, atom_count))
    X, D = (X**2, D**2) if loss == "kl" else (X, D)
    mask = rng.random(X.shape) > 0.2 if masked else None
    codes, expected = run_on_both(lambda: jc.encode(X, D, penalty, loss=loss, mask=mask))
    with use_cpu():
        objectives = [
            jc.losses.sparse_coding(X, Z, D, penalty, loss=loss, mask=mask)
            for Z in (codes, expected)
        ]
    assert_close(*objectives, 1e-4)
    assert np.mean(np.abs(codes - expected).max(axis=1) < 2e-2 * np.abs(expected).max()) > 0.99


def test_gradients_of_codes_are_the_cpus():
    rng = np.random.default_rng(0)
    X, D = (np.float32(rng.normal(size=(count, 10))) for count in (20, 6))
    gradient = jax.grad(lambda D: jnp.sin(jc.encode(X, D, L1(0.5))).sum())
    platform = iter(["gpu", "cpu"])
    assert_close(*run_on_both(lambda: platforms.specialise(gradient, D, platform=next(platform))))


@pytest.mark.parametrize("axis", [0, 1])
def test_the_first_of_equal_scores_is_picked(axis):
    scores = np.float32(np.random.default_rng(0).integers(4, size=(9, 20)))
    for found in run_on_both(lambda: compiled(first_largest)(scores, axis)):
        np.testing.assert_array_equal(found, scores.argmax(axis))


@pytest.mark.parametrize(("row_count", "label_count"), [(1, 3), (16, 1), (256, 40), (5000, 7)])
def test_sums_by_label_are_exact_for_integers(row_count, label_count):
    rng = np.random.default_rng(row_count)
    labels = np.int32(label_count * rng.random(row_count) ** 3)
    values = np.float32(rng.integers(-9, 10, (row_count, 3)))
    expected = np.eye(label_count)[labels].T @ values
    for sums in run_on_both(lambda: compiled(sum_by_label)(values, labels, label_count)):
        np.testing.assert_array_equal(sums, expected)


@pytest.mark.parametrize("block_size", [16, 2**16])
def test_sparse_products_equal_dense_ones(monkeypatch, block_size):
    monkeypatch.setattr("jaxcode.core.sparse._BLOCK_SEGMENTS", block_size)
    monkeypatch.setattr(platforms, "ACCELERATOR_ENTRIES", 200)
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(40, 90)) * (rng.random((40, 90)) < rng.random((40, 1)) ** 2)
    dense[[0, 7, -1]] = 0
    X = pack(sparse.csr_array(dense), "f4", columns=True)
    atoms, weights = (np.float32(rng.normal(size=shape)) for shape in ((90, 3), (3, 40)))
    expected = dense @ atoms, weights @ dense, np.sum(dense**2, axis=1)

    @compiled
    def multiply(X, atoms, weights):
        return matmul(X, atoms), matmul(weights, X), X.squared_lengths()

    for found in run_on_both(lambda: multiply(X, atoms, weights)):
        for actual, exact in zip(found, expected, strict=True):
            assert_close(actual, exact, 1e-5)


@pytest.mark.parametrize(
    ("budget", "batch_shape"), [(150, "[100]"), (300, "[3,100]"), (700, "[7,100]")]
)
def test_members_are_batched_within_the_memory_budget(monkeypatch, budget, batch_shape):
    monkeypatch.setattr(members, "_BATCH_ENTRIES", budget)

    def run(scales):
        return members.map_members(lambda scale: jnp.sin(scale * jnp.arange(100.0)).sum(), scales)

    scales = np.arange(7, dtype=np.float32)
    specialised = jax.jit(lambda scales: platforms.specialise(run, scales, platform="gpu"))
    assert f"f32{batch_shape} = sin" in str(specialised.trace(scales).jaxpr)
    assert_close(specialised(scales), np.sin(np.outer(scales, np.arange(100))).sum(axis=1))


@pytest.mark.parametrize(("values", "call_count"), [([-1.0, -2.0], 0), ([-1.0, 2.0], 1)])
def test_under_vmap_a_branch_runs_only_if_a_member_needs_it(values, call_count):
    calls = []

    def double_if_positive(value):
        def double():
            jax.debug.callback(lambda: calls.append(None))
            return 2 * value

        return when(value > 0, double, value)

    result = jax.jit(jax.vmap(double_if_positive))(np.float32(values))
    np.testing.assert_array_equal(result, np.maximum(values, 2 * np.array(values)))
    jax.effects_barrier()
    assert len(calls) == call_count


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_many_centres_of_narrow_data_need_little_memory(platform):
    def fit(X):
        return jc.fit(jc.VQ(2000), X, key=KEY, max_steps=3).model

    specialised = jax.jit(lambda X: platforms.specialise(fit, X, platform=platform))
    program = specialised.lower(jax.ShapeDtypeStruct((2_000_000, 3), np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e9


@pytest.mark.parametrize(("value", "message"), [(np.nan, r"X\[5, 2\] is nan"), (-1.0, "negative")])
def test_large_device_arrays_are_validated_on_the_device(monkeypatch, value, message):
    monkeypatch.setattr(host, "is_far", lambda array: isinstance(array, jax.Array))
    X = jnp.ones((host.LARGE_ENTRIES // 4 + 1, 4)).at[5, 2].set(value)
    with pytest.raises(ValueError, match=message):
        jc.fit(jc.NMF(2, "kl"), X, key=KEY)
    assert host.extremes(X, X == 1) == (0, 1)
