"""The methods that the contract suite holds to its promises. A new one joins by one line."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
import pytest

import jaxcode as jc
from jaxcode.penalties import L1, TopK

K, N, D = 4, 96, 7
KEY = jax.random.key(0)
SGD = optax.sgd(0.1, momentum=0.5)
OUTSIDE = optax.sgd(0.05)


def samples(seed=0, n=N):
    """Positive rows, each mostly one of K distinct causes, so that every method has one answer."""
    rng = np.random.default_rng(seed)
    causes = np.eye(K, D) + 0.15 * rng.random((K, D))
    cause = np.resize(np.repeat(np.arange(K), K + 1 - np.arange(K)), n)
    amounts = np.eye(K)[cause] * (2 - 0.3 * np.arange(K)) * rng.uniform(1, 1.4, (n, 1))
    amounts += 0.1 * rng.random((n, K))
    return (amounts @ causes + 0.02 * rng.random((n, D))).astype(np.float32)


def mixtures(seed=0, n=N, power=3):
    """Dense mixtures of K independent sources, with a little noise. A power of 1 is Gaussian."""
    rng = np.random.default_rng(seed)
    mixing = np.linalg.qr(rng.normal(size=(D, D)))[0][:K] * (2 - 0.4 * np.arange(K))[:, None]
    sources = rng.normal(size=(n, K)) ** power
    rows = 1 + sources / sources.std(axis=0) @ mixing / 4
    return (rows + 0.005 * rng.normal(size=(n, D))).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Case:
    make: Callable
    """From a code size to the method."""
    options: dict = dataclasses.field(default_factory=dict)
    penalised: Callable | None = None
    """From a penalty weight to the method, where it has one."""
    online: bool = True
    nonnegative: bool = False
    masks: bool = True
    offset: bool = False
    """Whether the model moves with its data."""
    rank_limited: bool = False
    """Whether data of too low a rank is refused."""
    needs_key: bool = True
    samples: Callable = samples
    online_steps: int = 300
    outside: optax.GradientTransformation = OUTSIDE
    """An optimiser that suits the model's loss."""
    chaotic: bool = False
    """Whether rounding alone can lead a fit to another, equally good model."""
    unique: bool = True
    """Whether the objective has one best model on these samples, up to order and sign."""
    variant: bool = False
    """Cases that share nearly all their code with another wait for `pytest -m variant`."""

    def fit(self, X, k=K, key=KEY, **options):
        return jc.fit(self.make(k), X, key=key, **self.options | options)


def unmixing(make, **traits):
    usual = {"masks": False, "online": False, "offset": True, "rank_limited": True}
    return Case(make, samples=mixtures, **usual | traits)


def network(make, **traits):
    return Case(make, masks=False, offset=True, unique=False, online_steps=3000, **traits)


def bayesian(method, power):
    # Each compiles for several seconds, so the quick suite leaves them to test_nonlinear.py.
    return Case(
        lambda k: method(k, 8),
        offset=True,
        unique=False,
        chaotic=True,
        samples=functools.partial(mixtures, power=power),
        outside=optax.rmsprop(1e-3),
        variant=True,
    )


CASES = {
    "sparse": Case(jc.SparseCoding, penalised=lambda w: jc.SparseCoding(K, L1(w))),
    "sparse-batches": Case(jc.SparseCoding, {"batch_size": 32}),
    "sparse-optax": Case(lambda k: jc.SparseCoding(k, optimizer=SGD), variant=True),
    "sparse-pursuit": Case(lambda k: jc.SparseCoding(k, TopK(1)), variant=True),
    "vq": Case(jc.VQ, offset=True),
    "affine": Case(jc.Affine, offset=True),
    "convex": Case(jc.Convex, offset=True),
    "conic": Case(jc.Conic, nonnegative=True),
    "nmf": Case(
        jc.NMF, penalised=lambda w: jc.NMF(K, penalty=L1(w)), nonnegative=True, variant=True
    ),
    "nmf-kl": Case(lambda k: jc.NMF(k, "kl"), nonnegative=True),
    "archetypes": Case(jc.Archetypes, offset=True),
    "pca": unmixing(jc.PCA, masks=True, needs_key=False),
    "ica": unmixing(jc.ICA),
    "ica-free": unmixing(lambda k: jc.ICA(k, orthogonal=False), variant=True),
    "fastica": unmixing(lambda k: jc.ICA(k, solver="fastica"), variant=True),
    "orthonormal-ica": unmixing(
        lambda k: jc.OrthonormalICA(k, n_dimensions=k), online=True, variant=True
    ),
    "rica": unmixing(
        lambda k: jc.RICA(k, n_dimensions=K),
        penalised=lambda w: jc.RICA(K, w, n_dimensions=K),
        online=True,
    ),
    "lococode": network(lambda k: jc.Lococode(k, starts=1)),
    "autoencoder": network(jc.Autoencoder, variant=True),
    "nfa": bayesian(jc.NonlinearFA, 1),
    "nifa": bayesian(jc.NonlinearIFA, 3),
}
# The cases that each treat their rows in a way of their own.
DISTINCT = [
    *("sparse", "vq", "convex", "nmf", "nmf-kl", "archetypes"),
    *("pca", "ica", "rica", "lococode", "nfa"),
]


def assert_close(actual, expected, share=1e-3):
    """Equal to within a share of the largest expected entry."""
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


def has_accelerator():
    return jax.default_backend() != "cpu"


def assert_same_codes(actual, expected):
    """Equal on a CPU. A GPU picks kernels by timing them, so two programs may round differently."""
    assert_close(actual, expected, 1e-3 if has_accelerator() else 0)


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


def variants(*values, slow=0):
    """Parameters that mostly repeat another's code path. The first `slow` of them run in CI."""
    rows = (value if isinstance(value, tuple) else (value,) for value in values)
    return [
        pytest.param(*row, marks=pytest.mark.slow if i < slow else pytest.mark.variant)
        for i, row in enumerate(rows)
    ]


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
