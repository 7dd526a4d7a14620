"""Eager `encode` takes a shortcut for clean rows, and gives what the full path gives."""

import functools
import gc

import jax
import numpy as np
import pytest
from cases import KEY, K, assert_close, samples

import jaxcode as jc
from jaxcode.core import host, shortcut

OFFSET = 1e8


@functools.cache
def fitted(name):
    return jc.fit(getattr(jc, name)(K), samples().astype(float) + OFFSET, key=KEY).model


@pytest.mark.parametrize("name", ["PCA", "VQ", "Convex"])
def test_float64_rows_keep_their_digits(name):
    model, X = fitted(name), samples(1).astype(float) + OFFSET
    expected = model.encode(X.tolist())
    assert shortcut.codes(model, X) is not None
    assert_close(model.encode(X), expected)
    assert_close(model.encode(X[5]), expected[5])
    assert_close(jax.jit(lambda: model.encode(X))(), expected)


@pytest.mark.parametrize("order", "CF")
def test_large_arrays_are_shared_among_the_cores(order, monkeypatch):
    X = np.asarray(samples(n=5001).astype(float) + OFFSET, order=order)
    expected = jc.fit(jc.PCA(K), X).model
    codes = expected.encode(X)
    monkeypatch.setattr(host, "LARGE_ENTRIES", 2**10)
    monkeypatch.setattr(host, "_BLOCK_ENTRIES", 2**9)
    monkeypatch.setattr(shortcut, "_BLOCK_ENTRIES", 2**13)
    assert_close(jc.fit(jc.PCA(K), X).model.encode(X), codes, 1e-5)
    X[4999, 2] = np.nan
    with pytest.raises(ValueError, match=r"X\[4999, 2\] is nan"):
        expected.encode(X)


def test_bad_rows_and_atoms_are_still_refused():
    atoms, cone = jax.device_put(samples()[:K]), jc.penalties.NonNegative()
    model, x = jc.Dictionary(atoms, cone, beta=1.0), samples()[0]
    for bad, message in [(-x, "nonnegative"), (x * 1e20, "rescale"), (x[1:], "7 features")]:
        with pytest.raises(ValueError, match=message):
            model.encode(bad)
    with pytest.raises(ValueError, match="is nan"):
        jc.Dictionary(atoms * np.nan, cone).encode(x)


def test_a_model_is_not_kept_alive():
    model = jc.Dictionary(jax.device_put(samples()[:K]), jc.penalties.OneHot())
    assert model.encode(samples()[2]).argmax() == 2
    name = id(model)
    del model
    gc.collect()
    assert name not in shortcut._SHORTCUTS


def test_a_bound_method_is_a_pytree_with_its_docstring():
    model, X = fitted("PCA"), np.float32(samples() + OFFSET)
    assert_close(jax.jit(lambda encode: encode(X))(model.encode), model.encode(X))
    assert model.encode.__doc__ == type(model).encode.__doc__
