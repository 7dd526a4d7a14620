"""NMF, conic coding, and codes under a beta divergence."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from cases import KEY, assert_close, is_finite, variants
from scipy.optimize import minimize, nnls
from sklearn.decomposition import NMF

import jaxcode as jc
from jaxcode.penalties import L1, ElasticNet, NonNegative

RNG = np.random.default_rng(0)
PARTS = np.float32(RNG.random((4, 15)) ** 3)
MEANS = np.float32(20 * RNG.random((120, 4)) ** 2 @ PARTS)
COUNTS = np.float32(RNG.poisson(MEANS))
POSITIVE = np.float32(MEANS * RNG.gamma(20, 1 / 20, MEANS.shape))
MASK = RNG.random(MEANS.shape) < 0.8


def divergences(x, y, beta):
    if beta == 1:
        return scipy.special.kl_div(x, y)
    if beta == 0:
        return x / y - np.log(x / y) - 1
    return (x**beta + (beta - 1) * y**beta - beta * x * y ** (beta - 1)) / (beta * (beta - 1))


@pytest.mark.parametrize("beta", [-1, 0, 0.5, 1, 1.5, 2, 3])
def test_beta_divergence_matches_its_formula(beta):
    X = COUNTS if beta > 0 else POSITIVE
    expected = np.mean(np.sum(MASK * divergences(X.astype(float), MEANS, beta), axis=1))
    found = jc.losses.beta_divergence(np.where(MASK, X, np.nan), MEANS, beta, mask=MASK)
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("beta", [0, 0.5, 1, 3])
def test_a_close_fit_keeps_its_digits(beta):
    X = np.float32(MEANS * (1 + 1e-4 * RNG.normal(size=MEANS.shape)))
    expected = divergences(X.astype(float), MEANS.astype(float), beta).sum(axis=1).mean()
    np.testing.assert_allclose(jc.losses.beta_divergence(X, MEANS, beta), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("beta", "weight"), [(1, 0), (1, 0.5), (0, 0), *variants((1.5, 0), (3, 0))]
)
def test_codes_match_a_general_optimiser(beta, weight):
    X, penalty = POSITIVE if beta == 0 else COUNTS, L1(weight, nonnegative=True)
    for scale in (1, 1e-6 if weight == 0 else 1):
        Z = np.asarray(jc.encode(scale * X, PARTS, penalty, loss=beta, mask=MASK), float) / scale
        assert Z.min() == 0
        for x, z, seen in zip(X[:15], Z, MASK, strict=False):

            def cost(z, x=x, seen=seen):
                return divergences(x, z @ PARTS + 1e-12, beta)[seen].sum() + weight * z.sum()

            best = minimize(cost, np.ones(4), bounds=[(0, None)] * 4, tol=1e-12).fun
            assert cost(z) <= best * (1 + 1e-4)


@pytest.mark.parametrize("k", [20, 80])
def test_kl_codes_are_optimal_for_overlapping_atoms_in_any_units(k):
    offsets = np.linspace(0, 1, 120) - np.linspace(0, 1, k)[:, None]
    D = np.float32(np.exp(-((offsets * k / 3) ** 2)) + 1e-3)
    X = np.float32(RNG.poisson(1e3 * RNG.gamma(0.3, 1, (8, k)) @ D)).astype(float)

    def optimum(x):
        y = x + 1
        for _ in range(20):  # Poisson regression, by reweighted least squares
            y = nnls((D / np.sqrt(y)).T, x / np.sqrt(y))[0] @ D
        return divergences(x, y, 1).sum()

    best = np.array([optimum(x) for x in X])
    for scale in (1, 1e-6, 1e6):
        found = jc.solve(np.float32(scale * X), D, NonNegative(), loss="kl", max_steps=200)
        assert found.converged.all()
        reached = divergences(X, np.asarray(found.codes, float) / scale @ D, 1).sum(axis=1)
        np.testing.assert_allclose(reached, best, rtol=3e-4)


def test_kl_codes_have_implicit_gradients(x64):
    @jax.jit
    @jax.value_and_grad
    def task(D):
        X = COUNTS[:6].astype(float)
        return jnp.sum(jnp.sin(jc.encode(X, D, NonNegative(), loss="kl", tol=1e-9)))

    D, direction = PARTS.astype(float) + 0.01, RNG.normal(size=PARTS.shape)
    expected = (task(D + 1e-5 * direction)[0] - task(D - 1e-5 * direction)[0]) / 2e-5
    np.testing.assert_allclose(np.sum(task(D)[1] * direction), expected, rtol=1e-3)


@pytest.mark.parametrize("masked", [False, *variants(True)])
def test_a_tall_kl_fit_keeps_a_cause_that_only_four_rows_show(masked):
    atoms, codes = RNG.gamma(0.3, 1, (6, 64)), RNG.gamma(0.5, 5, (40_000, 6))
    codes[:, 5] = 0
    codes[RNG.choice(len(codes), 4), 5] = 1500
    X = np.float32(RNG.poisson(codes @ atoms))
    mask = RNG.random(X.shape) < 0.9 if masked else None
    fit = jc.fit(jc.NMF(6, "kl"), X, mask=mask, key=KEY)
    planted = jc.Dictionary(np.float32(atoms), NonNegative(), beta=1)
    assert fit.history[-1] < 1.005 * planted.loss(X, mask=mask)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("beta", [2, 1, *variants(0, 0.5, 3)])
def test_fits_at_least_as_well_as_scikit_learn(beta):
    X = POSITIVE if beta < 1 else COUNTS
    model = jc.fit(jc.NMF(4, beta), X, key=KEY).model
    peer = NMF(4, beta_loss=beta, solver="cd" if beta == 2 else "mu", max_iter=1000, random_state=0)
    estimate = peer.fit_transform(X.astype(float)) @ peer.components_
    assert model.loss(X) <= 1.001 * divergences(X, estimate + 1e-12, beta).sum(axis=1).mean()
    assert model.components.min() >= 0


def test_zeros_are_fine_under_itakura_saito():
    X = COUNTS * (np.arange(120) > 0)[:, None]
    model = jc.fit(jc.NMF(4, "itakura-saito"), X, key=KEY).model
    assert is_finite((model, model.loss(X), model.encode(X)))
    assert not model.encode(X)[0].any()
    assert_close(model.loss(X * 1e6), model.loss(X))


@pytest.mark.parametrize("loss", ["squared", "kl"])
def test_penalties_act_on_unit_atoms(loss):
    method = jc.NMF(4, loss, penalty=ElasticNet(1, 0.05))
    fit = jc.fit(method, COUNTS, key=KEY)
    model = fit.model
    assert_close(np.linalg.norm(model.components, axis=1), np.ones(4), 1e-6)
    assert_close(fit.history[-1], model.loss(COUNTS))

    params, rest = jc.partition(model)
    slope = jax.grad(lambda p: jc.combine(p, rest).loss(COUNTS))(params).components
    moved = jc.Dictionary(
        model.components - 1e-3 * slope, model.penalty, model.constraint, model.beta
    )
    assert moved.project().loss(COUNTS) > (1 - 1e-4) * model.loss(COUNTS)


@pytest.mark.parametrize(
    ("loss", "mask"), [("squared", None), *variants(("squared", MASK), ("kl", MASK))]
)
def test_fixed_components_stay_exactly_as_given(loss, mask):
    model = jc.fit(jc.NMF(4, loss, fixed=5 * PARTS[:2]), MEANS, mask=mask, key=KEY).model
    np.testing.assert_array_equal(model.components[:2], 5 * PARTS[:2])
    assert_close(model.reconstruct(MEANS), MEANS, 1e-2)


def test_conic_coding_is_nmf_within_the_datas_range():
    conic, plain = (jc.fit(method(4), COUNTS, key=KEY).model for method in (jc.Conic, jc.NMF))
    assert_close(conic.reconstruct(COUNTS), plain.reconstruct(COUNTS))
    assert_close(conic.components.max(axis=1), np.full(4, COUNTS.max()), 1e-6)
    assert conic.components.max() <= COUNTS.max()


def test_starts():
    def first(start, seed):
        with pytest.warns(jc.ConvergenceWarning):
            fit = jc.fit(jc.NMF(4, start=start), COUNTS, key=jax.random.key(seed), max_steps=1)
        return fit.model.components

    assert_close(first("nndsvd", 0), first("nndsvd", 1), 1e-2)
    assert np.abs(first("random", 0) - first("random", 1)).max() > 0.1


def test_under_a_trace_negative_data_does_not_converge():
    fit = jax.jit(lambda X: jc.fit(jc.NMF(2), X, key=KEY, max_steps=500).converged)
    assert fit(COUNTS)
    assert not fit(COUNTS - 1)
    solve = jax.jit(lambda X: jc.solve(X, PARTS, NonNegative(), loss="kl").converged)
    assert solve(COUNTS[:2] - np.float32([[0], [100]])).tolist() == [True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jc.NMF(2, "poisson"), "loss must be"),
        (lambda: jc.NMF(2, start="svd"), "start must be"),
        (lambda: jc.NMF(2, penalty=jc.penalties.TopK(1)), "penalty must be L1"),
        (lambda: jc.NMF(2, fixed=PARTS), "n_components must count them"),
        (lambda: jc.NMF(4, fixed=-PARTS), r"fixed\[0, 0\]"),
        (lambda: jc.fit(jc.NMF(4, fixed=PARTS[:, 1:]), COUNTS, key=KEY), "fixed has shape"),
        (lambda: jc.encode(COUNTS, PARTS, L1(1), loss="kl"), "nonnegative=True"),
        (lambda: jc.encode(-COUNTS, PARTS, NonNegative(), loss="kl"), "nonnegative data"),
    ],
)
def test_bad_settings_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_kl_parts_sort_the_leukaemia_samples(real_data):
    X, labels, _ = real_data("leukaemia")
    strongest = np.argmax(jc.fit(jc.NMF(3, "kl"), X, key=KEY).model.encode(X), axis=1)
    namings = np.array(list(itertools.permutations(range(3))))
    assert np.sum(namings[:, strongest] == labels, axis=1).max() >= 37
