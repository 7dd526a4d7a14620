"""The ensemble cost against closed forms and Monte Carlo, and the fits against their generators."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from cases import KEY, assert_close, is_finite, variants
from scipy import special, stats

import jaxcode as jc
from jaxcode.losses import Gaussian, Unknowns, ensemble_cost


@pytest.mark.parametrize("masked", [False, True])
def test_a_linear_network_costs_the_negative_log_evidence(masked, x64):
    rng = np.random.default_rng(0)
    A, a, B, b, X = (rng.normal(size=s) for s in ((2, 3), 3, (3, 4), 4, (6, 4)))
    noise, W, centre = rng.uniform(0.2, 1, 4), A @ B, a @ B + b
    mask = rng.random(X.shape) < (0.7 if masked else 2)
    mask[:, 0] = True
    covariances = np.linalg.inv(np.eye(2) + (W * (mask / noise**2)[:, None]) @ W.T)
    means = np.einsum("nij,nj->ni", covariances, (X - centre) * mask / noise**2 @ W.T)
    marginal = W.T @ W + np.diag(noise**2)
    evidence = [
        stats.multivariate_normal(centre[m], marginal[m][:, m]).logpdf(x[m])
        for x, m in zip(X, mask, strict=True)
    ]
    unknowns = Unknowns.known(A, a, B, b, noise_std=noise, activation="linear")
    cost = jax.jit(ensemble_cost)
    rows = np.where(mask, X, np.nan)
    assert_close(cost(rows, unknowns, means, covariances, mask=mask), -np.mean(evidence), 1e-8)
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    assert cost(rows, unknowns, means, variances, mask=mask) > -np.mean(evidence)


def monte_carlo_cost(X, u, means, covariances, draws):
    """The mean of `log q − log p`, written from the generative model."""
    rng, logpdf, total = np.random.default_rng(1), stats.norm.logpdf, 0.0
    roots, (n, k) = np.linalg.cholesky(covariances), means.shape
    g = {"tanh": np.tanh, "asinh": np.arcsinh}[u.activation]
    parts = {f.name: getattr(u, f.name) for f in dataclasses.fields(u) if f.name != "activation"}
    parts = {name: jax.tree.map(np.asarray, part) for name, part in parts.items()}
    free = {name: part for name, part in parts.items() if part.log_std is not None}
    entropy = sum(stats.norm.entropy(0, np.exp(part.log_std)).sum() for part in free.values())
    entropy += np.linalg.slogdet(2 * np.pi * np.e * covariances)[1].sum() / 2
    groups = "a", "b", "unit_scale", "noise_scale", "source_scale", "source_mean", "source_logit"
    for _ in range(draws):
        z = {name: part.mean for name, part in parts.items()}
        z |= {name: rng.normal(part.mean, np.exp(part.log_std)) for name, part in free.items()}
        s = means + np.einsum("nij,nj->ni", roots, rng.normal(size=(n, k)))
        log_p = logpdf(X, g(s @ z["A"] + z["a"]) @ z["B"] + z["b"], np.exp(z["noise_scale"])).sum()
        each = logpdf(s[..., None], z["source_mean"], np.exp(z["source_scale"]))
        log_p += special.logsumexp(each + special.log_softmax(z["source_logit"], 1), 2).sum()
        log_p += logpdf(z["A"]).sum() + logpdf(z["B"], 0, np.exp(z["unit_scale"])[:, None]).sum()
        centres = np.append(z["prior_mean"], [0, 0])
        for name, centre, scale in zip(groups, centres, np.exp(z["prior_scale"]), strict=True):
            log_p += logpdf(z[name], centre, scale).sum() if name in free else 0
        total -= log_p + logpdf(np.append(z["prior_mean"], z["prior_scale"]), 0, 100).sum()
    return (total / draws - entropy) / n


@pytest.mark.parametrize("m", [1, 3])
def test_the_cost_is_close_to_monte_carlo(m):
    rng = np.random.default_rng(0)
    shapes = (2, 5), 5, (5, 4), 4, 5, 4, (2, m), (2, m), (2, m), 5, 7
    parts = [Gaussian(0.5 * rng.normal(size=s), np.full(s, -3.0)) for s in shapes]
    X, means, roots = (
        rng.normal(size=(40, 4)),
        rng.normal(size=(40, 2)),
        rng.normal(size=(40, 2, 2)),
    )
    covariances = 0.02 * (roots @ roots.swapaxes(1, 2) + np.eye(2))
    unknowns = Unknowns(*parts)
    gap = jax.jit(ensemble_cost)(X, unknowns, means, covariances)
    gap -= monte_carlo_cost(X, unknowns, means, covariances, 500)
    # A mixture's cost is a bound on the sampled one.
    assert -0.05 < gap < (0.05 if m == 1 else 0.15)


FIVE = jc.datasets.gaussian_factors(1300, key=jax.random.key(3))
TRAIN, FRESH = np.split(np.asarray(FIVE.X), [1000])


@pytest.fixture(scope="module")
def surplus():
    return jc.fit(jc.NonlinearFA(7, 30), TRAIN, key=KEY)


@pytest.mark.xdist_group("surplus")
class TestSurplusSources:
    def test_switch_themselves_off(self, surplus):
        model = surplus.model
        assert model.active_sources.tolist() == [True] * 5 + [False] * 2
        assert 8 < model.active_units.sum() < 25
        assert abs(model.noise_std.mean() - 0.1) < 0.015
        # A fit that exploits the cost's approximations leaves a cost that inference cannot find.
        assert_close(model.loss(TRAIN), surplus.history[-1], 2e-3)

    def test_intervals_cover_hidden_entries(self, surplus):
        mask = np.random.default_rng(0).random(FRESH.shape) < 0.8
        mean, variance = surplus.model.impute(np.where(mask, FRESH, np.nan), mask=mask)
        np.testing.assert_array_equal(mean[mask], FRESH[mask])
        assert not variance[mask].any()
        assert 0.85 < np.mean((np.abs(mean - FRESH) < 1.645 * np.sqrt(variance))[~mask]) < 0.95

    def test_samples_resemble_the_data(self, surplus):
        drawn = np.asarray(surplus.model.sample(5000, key=KEY))
        assert np.abs(drawn.mean(axis=0) - TRAIN.mean(axis=0)).max() < 0.1
        assert np.abs(np.cov(drawn.T) - np.cov(TRAIN.T)).max() < 0.15

    def test_a_gross_outlier_stays_finite(self, surplus):
        rows = TRAIN.copy()
        rows[3, 4] = 1e12
        assert is_finite((surplus.model.posterior(rows), surplus.model.loss(rows)))


@pytest.mark.slow
def test_a_fit_survives_a_gross_outlier():
    rows = TRAIN.copy()
    rows[3, 4] = 1e12
    fit = jc.fit(jc.NonlinearFA(7, 30), rows, key=KEY)
    assert is_finite((fit.model, fit.history, fit.model.encode(rows)))


@pytest.mark.slow
def test_the_mixtures_improve_on_ica_and_hold_for_new_samples():
    X, sources, _ = jc.datasets.independent_factors(2000, key=jax.random.key(7))
    factors = jc.fit(jc.NonlinearFA(8), X[:1000], key=KEY).model.encode(X[:1000])
    rotated = jc.fit(jc.ICA(), factors, key=KEY).model.encode(factors)
    codes = jc.fit(jc.NonlinearIFA(8), X[:1000], key=KEY).model.encode(X)
    seen, new = (
        jc.metrics.source_snr(codes[h], sources[h]) for h in (slice(1000), slice(1000, None))
    )
    assert seen > max(jc.metrics.source_snr(rotated, sources[:1000]), 15)
    assert new > seen - 1


@pytest.mark.slow
def test_the_helix():
    X, sources, _ = jc.datasets.helix(key=KEY)
    model = jc.fit(jc.NonlinearFA(1), X, key=KEY).model
    assert abs(stats.spearmanr(model.encode(X)[:, 0], sources[:, 0]).statistic) > 0.99
    assert np.abs(model.noise_std - 0.05).max() < 0.015


@pytest.mark.parametrize(
    ("settings", "options"),
    variants(
        ({"factorial": True, "activation": "tanh"}, {}),
        ({"optimizer": optax.adam(0.02)}, {}),
        ({"optimizer": optax.adam(0.003)}, {"batch_size": 128}),
        ({}, {"batch_size": 128}),
    ),
    ids=["factorial", "adam", "adam-batches", "batches"],
)
def test_every_learner_finds_the_noise(settings, options):
    fit = jc.fit(jc.NonlinearFA(5, 20, **settings), TRAIN[:400], key=KEY, tol=5e-3, **options)
    assert abs(fit.model.noise_std.mean() - 0.11) < 0.03
    assert np.sqrt(np.mean((fit.model.reconstruct(FRESH) - FRESH) ** 2)) < 0.13


def test_the_generators():
    X, sources, (A, a, B, b) = jax.tree.map(np.asarray, jc.datasets.independent_factors(key=KEY))
    assert np.std(X - np.arcsinh(sources @ A + a) @ B - b) == pytest.approx(0.1, rel=0.02)
    assert (np.sign(stats.kurtosis(sources)) == [1] * 4 + [-1] * 4).all()
    assert_close(sources.std(axis=0), np.ones(8))
    X, s, _ = jc.datasets.helix(noise=0, key=KEY)
    assert_close(X, np.hstack([np.sin(np.pi * s), np.cos(np.pi * s), s]))


def test_rows_under_vmap_need_no_more_memory_than_a_batch():
    model = jc.load(Path(__file__).parent / "saved/format-1/nfa.npz")
    X = jax.ShapeDtypeStruct((20_000, len(model.mean)), np.float32)
    batch, mapped = (
        jax.jit(encode).lower(X).compile().memory_analysis().temp_size_in_bytes
        for encode in (model.encode, jax.vmap(model.encode))
    )
    assert mapped < 2 * batch
