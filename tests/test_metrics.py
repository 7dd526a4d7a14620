from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from jaxcode import metrics


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_match_undoes_order_sign_and_length():
    true = normal(4, 9)
    found = true[[2, 0, 3, 1]] * np.array([[1e-200], [-3], [1e200], [-1]])
    index, sign, cosine = metrics.match(SimpleNamespace(components=found), true)
    assert (index.tolist(), sign.tolist()) == ([1, 3, 0, 2], [-1, -1, 1, 1])
    np.testing.assert_allclose(cosine, 1)


def test_match_is_optimal_where_greed_is_not():
    found = np.array([[0.7, 0.6, 0.15**0.5], [0.6, 0, 0.8]])
    result = metrics.match(found, np.eye(3)[:2])
    assert result.index.tolist() == [1, 0]
    np.testing.assert_allclose(result.cosine, 0.6)


def test_match_with_other_counts_and_zero_rows():
    index, sign, cosine = metrics.match([[0, -2, 0]], np.eye(3))
    assert (index.tolist(), sign.tolist(), cosine.tolist()) == ([-1, 0, -1], [0, -1, 0], [0, 1, 0])
    assert metrics.match([[0, 0], [1, 0], [0, 0]], np.eye(2)).cosine.tolist() == [1, 0]


def test_sparsity_and_hoyer():
    assert metrics.sparsity([[0, 1e-300], [-0.0, 0]]) == 0.75
    assert metrics.hoyer([[0, 0, 1e-200, 0], [0, 0, 0, 0]]) == 1
    assert metrics.hoyer([2, -2, 2, 2]) == 0
    assert metrics.hoyer([3, 4, 0, 0]) == pytest.approx(0.6)


def test_kurtosis_of_a_three_point_code():
    z = np.array([1.0, -1] + [0] * 18)  # active with probability p: 1/p − 3
    assert metrics.kurtosis(np.c_[1e-200 * z, 5 + z, 1e200 * z, 0 * z]) == pytest.approx(7)
    assert metrics.kurtosis(normal(99) ** 3) == pytest.approx(stats.kurtosis(normal(99) ** 3))


def test_entropy_against_closed_forms():
    Z = normal(40_000, 3) * [1e-200, 1, 1e200]
    assert metrics.entropy(Z) == pytest.approx(5.03, abs=0.01)
    gaussian = np.log2(2 * np.pi * np.e) / 2
    assert metrics.entropy(Z, bin_width=0.25) == pytest.approx(gaussian + 2, abs=0.01)
    assert metrics.entropy([0, 0, 1, -1]) == 1.5
    assert metrics.entropy(np.zeros((4, 2))) == 0


def planted_gabors(k, shape):
    rng = np.random.default_rng(1)
    position = rng.uniform(3, np.subtract(shape, 4), (k, 2))
    theta, phase = rng.uniform(0, np.pi, (2, k, 1, 1))
    f, octaves, aspect = (rng.uniform(*r, (k, 1, 1)) for r in [(0.12, 0.35), (0.9, 1.8), (0.8, 2)])
    sigma = np.sqrt(np.log(2) / 2) / (np.pi * f) * (2**octaves + 1) / (2**octaves - 1)
    y, x = np.indices(shape)[:, None] - position.T[..., None, None]
    z = (x + 1j * y) * np.exp(-1j * theta)
    envelope = np.exp(-(z.real**2 + (z.imag / aspect) ** 2) / (2 * sigma**2))
    atoms = (envelope * np.cos(2 * np.pi * f * z.real + phase)).reshape(k, -1)
    return atoms, position, *(a.ravel() for a in (theta, f, octaves, aspect))


def test_gabor_fit_recovers_planted_parameters():
    atoms, *truth = planted_gabors(40, (14, 18))
    fit = metrics.gabor_fit(atoms * np.logspace(-200, 200, 40)[:, None], (14, 18))
    for found, true in zip(fit, [*truth, 1], strict=True):
        np.testing.assert_allclose(found, true, atol=1e-4)


def test_gabor_fit_in_noise_is_as_good_as_the_truth():
    atoms = planted_gabors(40, (16, 16))[0]
    noise = 0.1 * normal(40, 256)
    true_r2 = 1 - np.mean(noise**2, axis=1) / (atoms + noise).var(axis=1)
    assert np.all(metrics.gabor_fit(atoms + noise).r2 >= true_r2)
    assert metrics.gabor_fit(noise[:8]).r2.max() < 0.2


def test_gabor_fit_of_colour_atoms():
    atoms, _, theta, *_ = planted_gabors(3, (12, 12))
    red_green = (atoms[..., None] * [1, -1, 0]).reshape(3, -1)
    np.testing.assert_allclose(metrics.gabor_fit(red_green).orientation, theta, atol=1e-4)


@pytest.mark.filterwarnings("error")
def test_gabor_fit_of_degenerate_atoms():
    y, x = np.indices((9, 9)).reshape(2, -1)
    blob = np.exp(-((y - 3) ** 2 + (x - 5) ** 2) / 6)
    fit = metrics.gabor_fit([0 * y, 1 + 0 * y, blob, (y == 0) & (x == 0), (-1) ** (x + y), y])
    assert fit.r2[:2].tolist() == [0, 0]
    assert np.isnan(fit.frequency[:2]).all()
    assert fit.r2[2:].min() > 0.95
    assert fit.bandwidth[2] == np.inf
    np.testing.assert_allclose(fit.position[2], [3, 5], atol=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.match(normal(2, 3), normal(2, 4)), "found has 3 features"),
        (lambda: metrics.match([[1, np.inf]], [[1, 1]]), r"found.*\[0, 1\]"),
        (lambda: metrics.sparsity([]), "non-empty"),
        (lambda: metrics.sparsity([1j]), "real"),
        (lambda: metrics.kurtosis(np.ones((5, 2))), "constant"),
        (lambda: metrics.entropy([1, 2], bin_width=0), "bin_width"),
        (lambda: metrics.gabor_fit(normal(2, 20)), "Pass shape"),
        (lambda: metrics.gabor_fit(normal(2, 20), (4, 4)), "product of 20"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_amari_ignores_order_sign_and_length():
    true = np.random.default_rng(0).normal(size=(3, 5))
    assert metrics.amari(true[::-1] * [[2], [-1], [9]], true) == pytest.approx(0, abs=1e-12)
    assert metrics.amari([[1, 1], [1, -1]], np.eye(2)) == pytest.approx(1)
    turned = [[1, 0.1], [-0.1, 1]]
    assert metrics.amari(turned, np.eye(2)) == pytest.approx(0.1)
    with pytest.raises(ValueError, match="as many of each"):
        metrics.amari(true[:2], true)


def test_source_snr_is_the_signal_over_the_noise():
    true, noise = np.random.default_rng(0).normal(size=(2, 100_000, 2))
    found = 3 - (true + noise * [0.1, 0.01])[:, ::-1]
    assert metrics.source_snr(found, true, average=False) == pytest.approx([20, 40], abs=0.15)
    assert metrics.source_snr(found, true) == pytest.approx(23, abs=0.15)
    assert metrics.source_snr(found[:, 0], true) == pytest.approx(3, abs=0.02)
    with pytest.raises(ValueError, match="one source a column"):
        metrics.source_snr(found[1:], true)


def test_bits_per_pixel():
    coin = np.arange(1000) % 2
    codes = np.column_stack([coin, 0 * coin, np.linspace(0, 1, 1000)])
    expected = (np.log2(1050 / 500.5) + np.log2(100)) / 4
    assert metrics.bits_per_pixel(codes, codes, 4) == pytest.approx(expected, rel=1e-3)
    assert metrics.bits_per_pixel(coin, [9], 1) == pytest.approx(np.log2(1050 / 500.5))
    assert metrics.bits_per_pixel(coin, [0.5], 1) == pytest.approx(np.log2(1050 / 0.5))
