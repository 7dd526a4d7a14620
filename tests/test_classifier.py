import jax
import numpy as np
import pytest
from cases import KEY, assert_close, assert_identical, variants

import jaxcode as jc

RNG = np.random.default_rng(0)
Y = RNG.permutation(np.repeat([0, 1, 2], [90, 30, 5]))
X = np.float32(np.eye(3, 5)[Y] * 4 + RNG.random((len(Y), 5)))
NAMES = np.array(["oak", "ash", "elm"])[Y]


def classifier(method, **options):
    return jc.ReconstructionClassifier(method, **options)


def test_one_centre_a_class_gives_the_distances_to_the_class_means():
    weights, mask = RNG.integers(1, 4, len(Y)), RNG.random(X.shape) < 0.9
    rows = np.where(mask, X.astype(float) + 1e7, np.nan)
    fit = jc.fit(classifier(jc.VQ(1)), rows, labels=Y, weights=weights, mask=mask, key=KEY)
    members = np.eye(3)[Y].T * weights
    means = members @ (X * mask) / (members @ mask)
    expected = np.sum(mask[:, None] * (X[:, None] - means) ** 2, axis=2) / 2
    assert fit.status == "optimal"
    assert_close(fit.model.errors(rows, mask=mask), expected, 1e-5)
    assert_close(fit.history[-1], np.average(expected[np.arange(len(Y)), Y], weights=weights))
    assert_close(fit.model.of_class(2).components, means[2:] + 1e7, 1e-6)


@pytest.mark.parametrize(
    "method", [jc.Conic(2), *variants(jc.Convex(3), jc.SparseCoding(1))], ids=type
)
def test_predicts_named_classes_and_is_saved_whole(method, tmp_path):
    model = jc.fit(classifier(method, ensemble=2), X, labels=NAMES, key=KEY, restarts=2).model
    assert model.classes == ("ash", "elm", "oak")
    np.testing.assert_array_equal(model.predict(X), NAMES)
    jc.save(tmp_path / "model.npz", model)
    assert_identical(jc.load(tmp_path / "model.npz"), model)


def test_restarts_are_chosen_class_by_class_and_a_fit_can_resume():
    method = classifier(jc.VQ(5))
    one, many = (jc.fit(method, X, labels=Y, key=KEY, restarts=n).model for n in (1, 8))
    again = jc.fit(method, X, labels=Y, key=jax.random.key(1), init=many).model
    first, best, resumed = (
        np.sum(m.errors(X) * np.eye(3, dtype="f")[Y], 0) for m in (one, many, again)
    )
    assert np.all(best <= first + 1e-5)
    assert best.sum() < first.sum()
    assert_close(resumed, best)


def test_works_under_a_trace():
    @jax.jit
    def predictions(X, y):
        fit = jc.fit(classifier(jc.VQ(2), n_classes=3), X, labels=y, key=KEY, max_steps=100)
        return fit.model.predict(X), fit.converged

    found, converged = predictions(X, Y)
    np.testing.assert_array_equal(found, Y)
    assert converged
    assert not predictions(X, Y + 1)[1]
    with pytest.raises(ValueError, match="pass n_classes="):
        jax.jit(lambda y: jc.fit(classifier(jc.VQ(2)), X, labels=y, key=KEY))(Y)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "needs labels"),
        (Y[1:], "labels has shape"),
        (np.where(np.arange(len(Y)) == 4, np.nan, Y), r"labels\[4\] is nan"),
        ([None, *NAMES[1:]], r"labels\[0\] is None"),
    ],
)
def test_bad_labels_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        jc.fit(classifier(jc.VQ(2)), X, labels=labels, key=KEY)


@pytest.mark.slow
def test_convex_models_read_digits(real_data):
    usps = real_data("usps")
    model = jc.fit(classifier(jc.Convex(25)), usps.X_train, labels=usps.y_train, key=KEY).model
    assert np.sum(model.predict(usps.X_test) != usps.y_test) < 125
