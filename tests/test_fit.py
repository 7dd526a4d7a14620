"""The fit loop: restarts, warm starts, callbacks, interruption, failure and the progress bar."""

import io
import os
import signal
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY, K, assert_close, assert_identical, is_finite, samples

import jaxcode as jc
from jaxcode.core import progress
from jaxcode.core.batches import draw_rows
from jaxcode.core.chunks import sweep

X = samples()
NOISE = np.float32(np.random.default_rng(0).normal(size=X.shape))
METHOD = jc.SparseCoding(K)


def test_restarts_keep_the_best():
    gains = []
    for seed in range(4):
        one, many = (jc.fit(METHOD, NOISE, key=jax.random.key(seed), restarts=n) for n in (1, 6))
        assert len(many.history) == many.n_steps
        assert_close(many.history[-1], many.model.loss(NOISE))
        gains.append(one.model.loss(NOISE) - many.model.loss(NOISE))
    assert min(gains) > -1e-4
    assert max(gains) > 1e-3


def test_a_warm_start_takes_a_model_or_components():
    cold = jc.fit(METHOD, NOISE, key=KEY)
    for init in (cold.model, np.asarray(cold.model.components) * 7):
        warm = jc.fit(METHOD, NOISE, key=jax.random.key(1), init=init)
        assert warm.n_steps < cold.n_steps
        assert_close(warm.model.components, cold.model.components, 1e-2)


def test_weights_act_as_counts():
    counts = np.random.default_rng(0).integers(0, 4, len(X))
    counted = jc.fit(METHOD, NOISE, key=KEY, weights=counts).model
    repeated = jc.fit(METHOD, np.repeat(NOISE, counts, axis=0), key=KEY).model
    assert_close(counted.components, repeated.components, 1e-2)
    assert_close(counted.penalty.weight, repeated.penalty.weight, 1e-5)


def test_batches_draw_rows_in_proportion_to_their_weights():
    drawn = draw_rows(jnp.array([0.0, 1, 0, 3, 0]), 5, 400, KEY)
    assert np.bincount(drawn, minlength=5).tolist() == [0, 100, 0, 300, 0]
    many = np.asarray(draw_rows(None, 2**30, 1000, KEY))
    assert 0.99 * 2**30 < many.max() < 2**30


def test_a_sweep_visits_each_row_once():
    values = jnp.arange(103.0)
    rows, total = sweep(lambda w, v: (2 * v, jnp.sum(w * v)), jnp.ones(103), values, chunk=10)
    np.testing.assert_array_equal(rows, 2 * values)
    assert total == 103 * 102 / 2


def test_a_callback_sees_each_round_and_can_stop_the_fit():
    seen = []

    def callback(fit):
        seen.append(fit)
        return len(seen) == 2

    with pytest.warns(jc.ConvergenceWarning, match="interrupted"):
        fit = jc.fit(METHOD, NOISE, key=KEY, callback=callback)
    assert (fit.status, fit.converged) == ("interrupted", False)
    assert 0 < seen[0].n_steps < seen[1].n_steps == fit.n_steps
    assert_identical(fit.model, seen[1].model)
    with pytest.raises(ValueError, match="callback needs an eager fit"):
        jax.jit(lambda: jc.fit(METHOD, NOISE, key=KEY, callback=callback))()


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_keeps_the_model_so_far():
    endless = {"key": KEY, "restarts": 200, "batch_size": 32}
    with pytest.warns(jc.ConvergenceWarning):
        first = jc.fit(METHOD, NOISE, max_steps=1, **endless)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(1.0, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        with pytest.warns(jc.ConvergenceWarning, match="interrupted"):
            fit = jc.fit(METHOD, NOISE, **endless)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)
    assert fit.status == "interrupted"
    assert len(fit.history) == fit.n_steps
    assert fit.model.components.shape == first.model.components.shape
    assert is_finite(fit.model)


def test_a_fit_that_turns_non_finite_keeps_its_last_good_state():
    failing = optax.sgd(lambda step: jnp.where(step < 70, 0.1, jnp.nan))
    method = jc.SparseCoding(K, optimizer=failing)
    with pytest.warns(jc.ConvergenceWarning, match="non-finite"):
        fit = jc.fit(method, NOISE, key=KEY)
    assert (fit.status, fit.converged) == ("non_finite", False)
    assert 0 < fit.n_steps <= 70
    assert is_finite((fit.model, fit.history))
    with pytest.warns(jc.ConvergenceWarning, match="max_steps"):
        assert_identical(jc.fit(method, NOISE, key=KEY, max_steps=fit.n_steps).model, fit.model)


def test_a_bad_batch_under_a_trace_leaves_the_state_alone():
    state = METHOD.init(X, key=KEY)
    after, loss = jax.jit(METHOD.step)(state, X * np.nan)
    assert np.isnan(loss)
    assert_identical(after, state)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "notebook", "wanted", "shown"),
    [
        (Terminal, False, None, True),
        (io.StringIO, True, None, True),
        (io.StringIO, False, None, False),
        (io.StringIO, False, True, True),
        (Terminal, False, False, False),
    ],
)
def test_the_bar_shows_only_where_someone_watches(monkeypatch, stream, notebook, wanted, shown):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    if notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    jc.fit(METHOD, X, key=KEY, progress=wanted)
    assert ("loss" in sys.stderr.getvalue()) == shown


def test_a_status_equals_its_name_and_its_number():
    assert jc.Status.plateau == "plateau"
    assert jc.Status.plateau != "optimal"
    assert jc.Status.plateau == jnp.int32(1)
    assert f"{jc.Status.plateau}" == "plateau"


def test_importing_has_no_side_effects():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxcode
assert dict(jax.config.values) == before
assert not {"matplotlib", "pooch", "sklearn"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once any array exists
assert jax.device_count("cpu") == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)
