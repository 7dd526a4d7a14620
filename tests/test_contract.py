"""What every method promises, in the order of docs/fitting.md."""

import functools
import math
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from cases import (
    CASES,
    KEY,
    D,
    K,
    N,
    assert_close,
    assert_identical,
    assert_same_codes,
    is_finite,
    samples,
)

import jaxcode as jc
from jaxcode.core import platforms

MASK = np.random.default_rng(1).random((N, D)) < 0.9
COUNTS = np.random.default_rng(2).integers(0, 4, N)


def marked(name):
    # One worker takes a whole case, since its tests share compiled programs.
    marks = [pytest.mark.xdist_group(name)] + [pytest.mark.variant] * CASES[name].variant
    return pytest.param(name, marks=marks)


@pytest.fixture(scope="module", params=[marked(name) for name in CASES])
def case(request):
    yield CASES[request.param]
    jax.clear_caches()


@pytest.fixture(scope="module")
def X(case):
    return case.samples()


@pytest.fixture(scope="module")
def mask(case):
    return MASK if case.masks else None


@pytest.fixture(scope="module")
def fitted(case, X):
    return case.fit(X)


@pytest.fixture(scope="module")
def model(fitted):
    return fitted.model


@pytest.fixture(scope="module")
def traced_fits(case, X):
    """One jitted, vmapped call over keys, data sets and weights. The last data set is bad."""
    sets = np.stack([X, case.samples(1), X])
    sets[2, 3, 1] = np.nan

    def fit(key, X, weight):
        method = case.penalised(weight) if case.penalised else case.make(K)
        return jc.fit(method, X, key=key, max_steps=20_000, **case.options)

    arguments = jax.random.split(KEY, 3), sets, np.float32([0.1, 0.2, 0.1])
    return fit, arguments, jax.jit(jax.vmap(fit))(*arguments)


def directions(model):
    components = np.asarray(model.components, float)
    lengths = np.linalg.norm(components, axis=1, keepdims=True)
    return components / np.where(lengths > 0, lengths, 1)


def assert_no_worse(case, found, best, X, share):
    if case.unique:
        assert found.loss(X) < best.loss(X) + share * abs(best.loss(X))
    else:  # such fits also set the weights in their loss, so only errors compare
        errors = [np.mean((model.reconstruct(X) - X) ** 2) for model in (found, best)]
        assert errors[0] < (1 + share) * errors[1] + 0.02 * X.var(axis=0).mean()


def assert_same_span(codes, expected):
    """Gaussian sources can be turned at no cost, so codes need only agree up to a linear map."""
    codes = np.column_stack([codes, np.ones(len(codes))])
    assert jc.metrics.source_snr(codes @ np.linalg.lstsq(codes, expected)[0], expected) > 15


class TestTransforms:
    def test_a_traced_fit_matches_eager_fits(self, case, traced_fits):
        fit, arguments, traced = traced_fits
        assert traced.history.shape == (3, 20_000)
        for i in range(2):
            eager = fit(*(argument[i] for argument in arguments))
            assert traced.converged[i]
            assert int(traced.status[i]) == eager.status
            if case.unique:
                assert_close(traced.model.components[i], eager.model.components, 2e-2)
            else:  # rounding may settle it elsewhere among equally good models
                one, rows = jax.tree.map(lambda a, i=i: a[i], traced.model), arguments[1][i]
                assert_close(one.reconstruct(rows), eager.model.reconstruct(rows), 2e-2)
            assert np.isfinite(traced.history[i]).sum() == traced.n_steps[i]

    def test_compiled_and_eager_calls_agree(self, model, X):
        def calls(model, X):
            return model.encode(X), model.reconstruct(X), model.loss(X)

        for compiled, eager in zip(jax.jit(calls)(model, X), calls(model, X), strict=True):
            assert_close(compiled, eager)
        assert_close(jax.jit(model.decode)(model.encode(X)), model.reconstruct(X))
        assert_close(jax.jit(jax.vmap(model.encode))(X), model.encode(X))

    def test_gradients_match_finite_differences(self, model, x64, X):
        rows = X[:5].astype(float)
        direction = np.random.default_rng(0).normal(size=rows.shape)

        @jax.jit
        def both(X):
            return jnp.stack([model.loss(X), jnp.sum(jnp.sin(model.reconstruct(X)))])

        slopes = np.einsum("ond,nd->o", jax.jit(jax.jacrev(both))(rows), direction)
        differences = (both(rows + 1e-4 * direction) - both(rows - 1e-4 * direction)) / 2e-4
        np.testing.assert_allclose(slopes, differences, rtol=2e-2, atol=1e-3)

    def test_a_new_key_weight_or_tolerance_does_not_recompile(self, case, compilations, X):
        make = case.penalised or (lambda _: case.make(K))
        other = jax.random.key(5)
        jc.fit(make(0.1), X, key=KEY, tol=1e-3, **case.options).model.encode(X)
        compilations.clear()
        jc.fit(make(0.2), case.samples(3), key=other, tol=2e-3, **case.options).model.encode(X)
        assert compilations == []

    def test_trains_in_an_outside_loop_with_its_settings_fixed(self, case, model, X):
        params, rest = jc.partition(model)
        shifted, optimizer = np.roll(X, 1, axis=1), case.outside

        @jax.jit
        def step(params, state):
            gradient = jax.grad(lambda p: jc.combine(p, rest).loss(shifted))(params)
            change, state = optimizer.update(gradient, state)
            moved = jc.combine(optax.apply_updates(params, change), rest).project()
            return jc.partition(moved)[0], state

        state = optimizer.init(params)
        for _ in range(30):
            params, state = step(params, state)
        trained = jc.combine(params, rest)
        assert trained.loss(shifted) < model.loss(shifted)
        assert_identical(jc.partition(trained)[1], rest)
        assert_close(trained.project().components, trained.components, 1e-5)

    def test_learns_online_from_batches_of_any_size(self, case, model, mask, X):
        method = case.make(K)
        if not case.online:
            with pytest.raises(ValueError, match="all the data"):
                method.init(X, key=KEY)
            return
        state = method.init(X, key=KEY)
        for i in range(case.online_steps):
            state, loss = method.step(state, X[np.arange(i * 32, i * 32 + 32) % N])
        state, loss = jax.jit(method.step)(
            state, X[:1], mask=mask if mask is None else mask[:1], weights=jnp.ones(1)
        )
        assert np.isfinite(loss)
        assert_no_worse(case, method.model(state), model, X, 0.2)

    def test_every_product_asks_for_full_precision(self, case, X):
        def everything(X):
            model = case.fit(jax.lax.stop_gradient(X), max_steps=10).model
            return model.reconstruct(X).sum() + model.loss(X)

        text = jax.jit(jax.grad(everything)).lower(X).as_text()
        products = [line for line in text.splitlines() if "dot_general" in line]
        assert products
        assert all("HIGHEST, HIGHEST" in line for line in products)


class TestUnits:
    @pytest.mark.parametrize("scale", [1e-6, 1e6])
    def test_scaling_the_data_scales_the_model(self, case, model, scale, X):
        scaled = case.fit(X * np.float32(scale)).model
        if case.chaotic:
            assert_same_span(scaled.encode(X * np.float32(scale)), model.encode(X))
        else:
            assert_close(directions(scaled), directions(model), 2e-2)
        assert_close(scaled.reconstruct(X * np.float32(scale)) / scale, model.reconstruct(X), 2e-2)

    def test_an_offset_costs_no_accuracy(self, case, model, X):
        if not case.offset:
            return
        rows = X.astype(float) + 1e8
        far = case.fit(rows).model
        if case.chaotic:
            assert_same_span(far.encode(rows), model.encode(X))
            assert_close(far.loss(rows), model.loss(X), 0.1)
            return
        assert_close(far.encode(rows), model.encode(X), 2e-2)
        assert_close(far.loss(rows), model.loss(X), 1e-2)

    def test_repeating_rows_or_counting_them_leaves_the_loss_unchanged(self, model, X):
        assert_close(model.loss(np.tile(X, (2, 1))), model.loss(X), 1e-4)
        padded = np.append(COUNTS, np.zeros(N))
        counted = model.loss(np.tile(X, (2, 1)), weights=padded)
        assert_close(counted, model.loss(np.repeat(X, COUNTS, axis=0)), 1e-4)


class TestOneObjective:
    def test_the_history_ends_at_the_models_loss(self, fitted, X):
        assert len(fitted.history) == fitted.n_steps
        assert_close(np.median(fitted.history[-5:]), fitted.model.loss(X), 0.1)

    def test_a_code_does_not_depend_on_the_other_rows(self, model, X):
        codes = model.encode(X)
        crowd = np.concatenate([X[:1], 1000 * samples(4)[1:]])
        assert_close(model.encode(crowd)[0], codes[0])
        assert_close(model.encode(X[0]), codes[0])
        assert model.decode(codes[0]).shape == (D,)

    def test_hidden_entries_and_weightless_rows_have_no_influence(self, case, model, X):
        if not case.masks:
            for call in (case.fit, model.encode, model.loss):
                with pytest.raises(ValueError, match="takes no mask"):
                    call(X, mask=MASK)
            repeated = case.fit(np.repeat(X, COUNTS, axis=0)).model
            counted = case.fit(np.where(COUNTS[:, None] > 0, X, 50 - X), weights=COUNTS).model
            assert_no_worse(case, counted, repeated, np.repeat(X, COUNTS, axis=0), 0.01)
            return

        def fit(filler, ignored):
            rows = np.where(MASK, np.where(COUNTS[:, None] > 0, X, ignored), filler)
            return case.fit(rows.astype(np.float32), mask=MASK, weights=COUNTS).model

        masked = fit(np.nan, X)
        assert_close(fit(1e6, X).components, masked.components, 0)
        assert_close(fit(np.nan, 50 - X).components, masked.components, 2e-2)
        assert_close(masked.reconstruct(X), model.reconstruct(X), 0.1)
        filled = masked.reconstruct(np.where(MASK, X, np.nan), mask=MASK)
        assert np.median(np.abs(filled - X)[~MASK]) < 0.5 * np.median(X[~MASK])


DEGENERATE = {
    "zeros": lambda X: np.zeros_like(X),
    "constant": lambda X: np.full_like(X, 3),
    "zero rows": lambda X: X * (np.arange(N) % 3 == 0)[:, None],
    "zero and constant columns": lambda X: np.column_stack(
        [X[:, :-2], 0 * X[:, 0], 0 * X[:, 0] + 1]
    ),
    "two distinct rows": lambda X: X[np.arange(N) % 2 * 5],
    "rank one": lambda X: np.outer(X[:, 0], X[0]),
}


class TestDegenerateData:
    @pytest.mark.parametrize("name", DEGENERATE)
    def test_gives_a_finite_good_model(self, case, name, X):
        rows = DEGENERATE[name](X)
        if case.rank_limited and case.needs_key and np.linalg.matrix_rank(rows - rows[0]) < K:
            with pytest.raises(ValueError, match=r"X has rank \d"):
                case.fit(rows)
            return
        fit = case.fit(rows)
        assert fit.converged
        assert is_finite((fit.model, fit.model.encode(rows), fit.history))
        assert np.sum((fit.model.reconstruct(rows) - rows) ** 2) <= 0.2 * np.sum(rows**2)

    def test_more_components_than_samples_or_features(self, case, X):
        if case.rank_limited:
            with pytest.raises(ValueError, match="rank"):
                case.fit(X[:3], k=D + 2)
            return
        model = case.fit(X[:3], k=D + 2).model
        assert model.components.shape == (D + 2, D)
        assert np.sum((model.reconstruct(X[:3]) - X[:3]) ** 2) <= 0.2 * np.sum(X[:3] ** 2)

    def test_dead_atoms_restart_from_the_data(self, case, model, X):
        start = np.array(model.components)
        start[1], start[2] = 0, start[0]
        assert_no_worse(case, case.fit(X, init=start).model, model, X, 0.05)


class TestInputs:
    def test_every_container_gives_the_same_model(self, case, model, tmp_path, X):
        np.save(tmp_path / "x.npy", X)
        mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
        device, before = jnp.array(X), X.copy()
        swapped = X.astype(">f4")
        for rows in (device, X.tolist(), pd.DataFrame(X), mapped, np.asfortranarray(X), swapped):
            assert_identical(case.fit(rows).model, model)
            assert_same_codes(model.encode(rows), model.encode(X))
        np.testing.assert_array_equal(X, before)
        np.testing.assert_array_equal(device, before)

    def test_integers_and_booleans_become_floats_first(self, case, X):
        for rows in ((X * 80).astype(np.uint8), X > 0.5):
            assert_identical(case.fit(rows).model, case.fit(rows.astype(np.float32)).model)

    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_the_float_type_is_kept_under_x64(self, case, dtype, mask, x64, X):
        def outputs(X):
            fit = case.fit(X, mask=mask, weights=COUNTS, max_steps=10)
            return fit.model, fit.history, fit.model.reconstruct(X), fit.model.loss(X)

        shapes = jax.eval_shape(outputs, X.astype(dtype))
        assert {leaf.dtype for leaf in jax.tree.leaves(shapes)} - {np.dtype(bool)} == {
            np.dtype(dtype)
        }


GOOD = samples()


def spoiled(value):
    rows = GOOD.copy()
    rows[5, 2] = rows[9, 0] = value
    return rows


BAD_INPUT = [
    ({"X": spoiled(np.nan)}, "X[5, 2] is nan; replace it"),
    ({"X": spoiled(np.inf), "mask": np.ones(GOOD.shape, bool)}, "X[5, 2] is inf"),
    ({"X": GOOD * 1e20}, "rescale"),
    ({"X": GOOD * 1e-25}, "rescale"),
    ({"X": GOOD + 1j}, "X must hold real numbers"),
    ({"X": GOOD[0]}, "X has shape (7,); reshape"),
    ({"X": GOOD[:0]}, "X is empty"),
    ({"X": [[1, 2], [3]]}, "X must be a rectangular array"),
    ({"X": np.ma.masked_array(GOOD, ~MASK)}, "mask=~X.mask"),
    ({"mask": MASK[1:]}, "mask has shape"),
    ({"mask": MASK / 2}, "mask[0, 0] is 0.5"),
    ({"mask": MASK & False}, "mask hides every entry"),
    ({"weights": np.arange(N) - 1}, "weights[0] is -1"),
    ({"weights": np.zeros(N)}, "weights are all zero"),
    ({"weights": np.ones(3)}, "weights has shape"),
    ({"init": np.ones((K + 1, D))}, "init has"),
    ({"k": 0}, "must be a whole number"),
    ({"k": 2.5}, "must be a whole number"),
    ({"key": 0}, "key must be"),
    ({"restarts": 0}, "restarts must be"),
    ({"max_steps": -1}, "max_steps must be"),
    ({"batch_size": 0}, "batch_size must be"),
    ({"labels": COUNTS}, "learns without labels"),
    ({"tol": -1}, "tol must be"),
]


class TestBadInput:
    def test_is_refused_before_compiling(self, case, compilations, X):
        negative = [({"X": spoiled(-1)}, "X[5, 2] is -1.0")] if case.nonnegative else []
        keyless = [({"key": None}, "key must be")] if case.needs_key else []
        for arguments, message in BAD_INPUT + negative + keyless:
            with pytest.raises(ValueError, match=re.escape(message)):
                case.fit(**{"X": X} | arguments)
        assert not {"jit(start)", "jit(advance)"} & set(compilations)

    def test_the_model_refuses_it_too(self, model, X):
        for call in (model.encode, model.reconstruct, model.loss):
            with pytest.raises(ValueError, match=r"X\[5, 2\] is nan"):
                call(spoiled(np.nan))
            with pytest.raises(ValueError, match=f"must have {D} features"):
                call(X.T)
        with pytest.raises(ValueError, match="Z has shape"):
            model.decode(X)

    def test_under_a_trace_the_fit_has_not_converged(self, traced_fits):
        traced = traced_fits[2]
        assert not traced.converged[2]
        assert int(traced.status[2]) == jc.Status.non_finite


class TestHonestStatus:
    def test_a_default_fit_converges(self, fitted):
        assert fitted.converged is True
        assert fitted.status in ("optimal", "plateau")

    def test_stopping_short_warns_once(self, case, X):
        hidden = None if case.needs_key else MASK  # without it, PCA takes one step
        with pytest.warns(jc.ConvergenceWarning, match="max_steps") as caught:
            fit = case.fit(np.abs(np.sin(1e3 * X)), mask=hidden, tol=0, max_steps=1)
        assert len(caught) == 1
        assert (fit.status, fit.converged, fit.n_steps) == ("max_steps", False, 1)


class TestRepeatable:
    def test_the_display_and_callbacks_do_not_change_the_fit(self, case, fitted, X):
        assert_identical(case.fit(X, progress=True), fitted)
        assert_identical(case.fit(X, callback=lambda fit: None), fitted)

    def test_components_come_in_a_fixed_order_and_sign(self, case, model, X):
        other = case.fit(X, key=jax.random.key(7)).model
        if case.unique:
            assert_close(directions(other), directions(model), 5e-2)
        else:
            strength = np.var(other.encode(X), axis=0) * np.sum(other.components**2, axis=1)
            assert (np.diff(strength) < 0.02 * strength[0]).all()


def array_sizes(jaxpr):
    for equation in jaxpr.eqns:
        yield from (math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                inner = getattr(inner, "jaxpr", inner)
                if hasattr(inner, "eqns"):
                    yield from array_sizes(inner)


# The data must be larger than a chunk, and an accelerator's are long.
@pytest.mark.parametrize(("platform", "n"), [("cpu", 200_000), ("gpu", 4_000_000)])
def test_memory_is_bounded(case, platform, n):
    k, d = 32, 40

    def everything(X, mask):
        mask = mask if case.masks else None
        model = case.fit(X, k=k, mask=mask, max_steps=10).model
        return model.loss(X, mask=mask), model.encode(X)

    shapes = jax.ShapeDtypeStruct((n, d), "float32"), jax.ShapeDtypeStruct((n, d), bool)
    specialised = functools.partial(platforms.specialise, everything, platform=platform)
    assert max(array_sizes(jax.make_jaxpr(specialised)(*shapes).jaxpr)) <= n * d


def test_is_saved_whole(model, tmp_path, X):
    jc.save(tmp_path / "model.npz", model)
    assert_identical(jc.load(tmp_path / "model.npz"), model)
    np.save(tmp_path / "x.npy", X)
    script = (
        "import jaxcode, numpy\n"
        "numpy.save('z.npy', jaxcode.load('model.npz').encode(numpy.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_same_codes(np.load(tmp_path / "z.npy"), model.encode(X))
