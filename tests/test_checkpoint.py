"""A resumed fit ends exactly as an unbroken one."""

import signal
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from cases import CASES, KEY, K, assert_close, assert_identical, has_accelerator, samples, variants

import jaxcode as jc

pytestmark = pytest.mark.filterwarnings("ignore::jaxcode.ConvergenceWarning")

KILLED = """
import os, signal, jax, numpy, jaxcode as jc
def kill(fit):
    if fit.n_steps > 600:
        os.kill(os.getpid(), signal.SIGKILL)
jc.fit(jc.SparseCoding(4), numpy.load("x.npy"), key=jax.random.key(0), batch_size=32, restarts=2,
       checkpoint="state", callback=kill)
"""


def test_after_a_kill(tmp_path):
    np.save(tmp_path / "x.npy", X := samples())
    assert (
        subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path).returncode == -signal.SIGKILL
    )
    options, seen = {"key": KEY, "batch_size": 32, "restarts": 2}, []
    resumed = jc.fit(
        jc.SparseCoding(4), X, checkpoint=tmp_path / "state", callback=seen.append, **options
    )
    assert seen[0].n_steps > 600
    unbroken = jc.fit(jc.SparseCoding(4), X, **options)
    assert_close(resumed.model.components, unbroken.model.components)
    if not has_accelerator():  # on a GPU, each process picks its own kernels
        assert_identical(resumed, unbroken)


@pytest.mark.parametrize(
    "name", ["sparse", *variants("rica", "sparse-optax", "nmf-kl", "lococode", "nfa")]
)
def test_after_an_interruption_or_too_few_steps(name, tmp_path):
    case, path = CASES[name], tmp_path / "state"
    X = case.samples()
    unbroken = case.fit(X)
    first = case.fit(X, checkpoint=path, callback=lambda fit: True)
    assert first.n_steps < unbroken.n_steps
    case.fit(X, checkpoint=path, max_steps=first.n_steps + 1)
    for _ in range(2):  # the second call finds the fit finished
        assert_identical(case.fit(X, checkpoint=path), unbroken)


def test_another_fits_file_is_neither_used_nor_replaced(tmp_path):
    X, path = samples(), tmp_path / "state"

    def fit(X=X, k=K, rate=0.1, weight=0.1, **options):
        method = jc.SparseCoding(k, jc.penalties.L1(weight), optimizer=optax.sgd(rate))
        return jc.fit(method, X, **{"key": KEY, "max_steps": 32, "checkpoint": path} | options)

    fit()
    written, changed = path.read_bytes(), X.copy()
    changed[50, 3] += 1e-3
    for options in ({"X": changed}, {"weights": np.arange(len(X))}, {"mask": X > 0.1}):
        with pytest.raises(ValueError, match="other data"):
            fit(**options)
    others = {"k": 5, "rate": 0.2, "weight": 0.2, "key": jax.random.key(1), "batch_size": 8}
    for name, value in (others | {"tol": 0.1, "restarts": 2, "init": X[:K]}).items():
        with pytest.raises(ValueError, match="other settings"):
            fit(**{name: value})
    assert fit().n_steps == 32
    assert path.read_bytes() == written

    for content in (written[:-40], b"notes"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged, or no checkpoint"):
            fit()
        assert path.read_bytes() == content
    with pytest.raises(ValueError, match="does not exist"):
        fit(checkpoint=tmp_path / "no" / "state")
    with pytest.raises(ValueError, match="needs an eager fit"):
        jax.jit(fit)(X)
