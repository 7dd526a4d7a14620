"""Every method lowers for CUDA and TPU on any host, with the accelerator's code paths."""

import re

import jax
import numpy as np
import pytest
from cases import CASES, KEY, D, K

import jaxcode as jc
from jaxcode.core import platforms
from jaxcode.penalties import L1, GroupL1, Log, NonNegative, OneHot, Simplex, SumToOne, TopK

ROW_COUNT = 20_000
ROWS = jax.ShapeDtypeStruct((ROW_COUNT, D), np.float32)
MASK = jax.ShapeDtypeStruct(ROWS.shape, bool)
# The decompositions that each platform has; any other custom call is a CPU kernel or a callback.
CUSTOM_CALLS = {
    "cuda": r"cu(solver)?_\w+|mhlo\.(topk|erf)",
    "tpu": r"Eigh|Qr|LuDecomposition|ProductOfElementaryHouseholderReflectors|mhlo\.(topk|erf)",
}


@pytest.fixture(autouse=True)
def _forbid_the_default_device(monkeypatch):
    """`is_accelerated` must have its answer from the platform that is lowered for."""

    def get_target():
        assert platforms._IS_ACCELERATED.value is not None
        return platforms._IS_ACCELERATED.value

    monkeypatch.setattr(platforms, "is_accelerated", get_target)


def lower(function, *arguments, targets=tuple(CUSTOM_CALLS)):
    traced = jax.jit(function).trace(*arguments)
    return {target: traced.lower(lowering_platforms=(target,)).as_text() for target in targets}


def assert_portable(function, *arguments, has_bfloat16=False):
    for platform, text in lower(function, *arguments).items():
        calls = set(re.findall(r"custom_call @([\w.]+)", text))
        assert {call for call in calls if not re.fullmatch(CUSTOM_CALLS[platform], call)} == set()
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert products
        assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
        assert any("xbf16>" in line for line in products) == has_bfloat16


@pytest.mark.parametrize("name", CASES)
def test_fit_and_encode_lower(name):
    def fit_and_encode(X):
        return CASES[name].fit(X, restarts=2).model.encode(X)

    assert_portable(fit_and_encode, ROWS)


@pytest.mark.parametrize("name", ["nmf", "pca"])
def test_masked_fit_and_encode_lower(name):
    def fit_and_encode(X, mask):
        return CASES[name].fit(X, mask=mask).model.encode(X, mask=mask)

    assert_portable(fit_and_encode, ROWS, MASK)


def test_published_lococode_lowers():
    assert_portable(lambda X: jc.fit(jc.PublishedLococode(K), X, key=KEY).model.encode(X), ROWS)


def test_the_classifier_lowers():
    method = jc.ReconstructionClassifier(jc.Convex(K))
    labels = np.arange(ROW_COUNT) % 3
    assert_portable(lambda X: jc.fit(method, X, labels=labels, key=KEY).model.errors(X), ROWS)


@pytest.mark.parametrize(
    "penalty",
    [
        L1(0.1),
        GroupL1(0.1, 4),
        Log(0.1, 1.0),
        NonNegative(),
        Simplex(),
        SumToOne(),
        OneHot(),
        TopK(12),
    ],
    ids=lambda penalty: type(penalty).__name__,
)
def test_codes_and_their_gradients_lower(penalty):
    rows = jax.ShapeDtypeStruct((ROW_COUNT, 80), np.float32)
    atoms = jax.ShapeDtypeStruct((200, 80), np.float32)
    gradient = jax.value_and_grad(lambda D, X: jc.encode(X, D, penalty).sum())
    # Only certified steps and the ranking of atoms may use bfloat16.
    has_bfloat16 = not isinstance(penalty, Log | SumToOne | OneHot)
    assert_portable(gradient, atoms, rows, has_bfloat16=has_bfloat16)


def test_pure_losses_lower():
    network = jax.tree_util.Partial(
        lambda W, x: jax.nn.tanh((W * x[None]).sum(1)), np.eye(D, dtype="f")
    )
    assert_portable(lambda X: jc.losses.network_flatness(network, X), ROWS)


def test_the_code_path_follows_the_lowering_platform():
    def fit(X):
        return jc.fit(jc.VQ(70), X, key=KEY, restarts=3).model

    texts = lower(fit, ROWS, targets=("cpu", "cuda"))
    scatter = f"tensor<70x{D}xf32>, tensor<{ROW_COUNT // 2}x1xi32>"
    batched_scores = f"tensor<3x{ROW_COUNT}x80xf32>"
    assert scatter in texts["cpu"]
    assert scatter not in texts["cuda"]
    assert batched_scores in texts["cuda"]
    assert batched_scores not in texts["cpu"]
