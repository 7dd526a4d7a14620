"""The scikit-learn adapter."""

import pickle
import warnings

import numpy as np
import optax
import pandas as pd
import pytest
from cases import CASES, K, assert_close, mixtures, samples, variants
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import jaxcode as jc
from jaxcode.sklearn import Classifier, Transformer

CHECKED = {
    "pca": Transformer(jc.PCA(2)),
    "nmf": Transformer(jc.NMF(2)),
    "vq": Transformer(jc.VQ(2)),
    "sparse": Transformer(jc.SparseCoding(2)),
    "ica": Transformer(jc.ICA(2)),
    "classifier": Classifier(jc.VQ(2)),
}


@pytest.mark.parametrize("name", variants(*CHECKED, slow=2))
def test_check_estimator(name):
    estimator = CHECKED[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        estimator_checks.check_estimator(estimator)
        estimator_checks.check_dataframe_column_names_consistency(name, estimator)


@pytest.mark.parametrize("name", CASES)
def test_every_methods_arguments_are_parameters(name):
    estimator = Transformer(CASES[name].make(K))
    size = "method__n_sources" if name in ("nfa", "nifa") else "method__n_components"
    copy = pickle.loads(pickle.dumps(clone(estimator).set_params(**{size: 2})))
    before, after = estimator.get_params(), copy.get_params()
    assert (before.pop(size), after.pop(size)) == (K, 2)
    for parameter in before.keys() - {"method", "method__optimizer"}:
        assert repr(after[parameter]) == repr(before[parameter])


def test_a_grid_search_reaches_the_penalty_in_a_pipeline():
    X = samples()
    y = X[:, :K].argmax(axis=1)
    pipeline = make_pipeline(
        Transformer(jc.SparseCoding(K, jc.penalties.L1(1))), LogisticRegression()
    )
    grid = {"transformer__method__penalty__weight": [100.0, 0.1]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(X, y)
    assert search.best_estimator_[0].model_.penalty.weight == np.float32(0.1)
    assert search.best_score_ > 0.95
    with pytest.raises(ValueError, match="Invalid parameter 'method__size'"):
        pipeline[0].set_params(method__size=3)


@pytest.mark.parametrize("columns", [list("abcdefg"), range(7), [3, 1, 4, 5, 9, 2, 6.5]])
def test_frames_keep_their_names_and_are_never_misread(columns):
    frame = pd.DataFrame(mixtures(), columns=columns, index=np.arange(96) + 5)
    estimator = Transformer(jc.PCA(K)).set_output(transform="pandas").fit(frame)
    codes = pickle.loads(pickle.dumps(estimator)).transform(frame)
    assert list(codes) == ["pca0", "pca1", "pca2", "pca3"]
    assert codes.index.equals(frame.index)
    assert_close(codes, jc.fit(jc.PCA(K), frame).model.encode(frame))
    assert_close(estimator.inverse_transform(codes), frame, 0.02)
    with pytest.raises(ValueError, match="same order"):
        estimator.transform(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match="that order"):
        estimator.inverse_transform(codes.iloc[:, ::-1])


def test_nan_is_missing_only_on_request():
    X = mixtures()
    holes = np.where(np.random.default_rng(0).random(X.shape) < 0.05, np.nan, X)
    with pytest.raises(ValueError, match="NaN"):
        Transformer(jc.PCA(K)).fit(holes)
    estimator = Transformer(jc.PCA(K), allow_nan=True).fit(holes)
    filled = estimator.inverse_transform(estimator.transform(holes))
    assert np.median(np.abs(filled - X)[np.isnan(holes)]) < 0.05


def test_a_classifier_with_an_optimiser_survives_pickling():
    X = samples()
    y = np.array(["a", "b"], object)[X[:, :K].argmax(axis=1) % 2]
    estimator = Classifier(jc.ReconstructionClassifier(jc.VQ(3, optimizer=optax.adam(0.03))))
    copy = pickle.loads(pickle.dumps(estimator.fit(X, y)))
    assert copy.score(X, y) > 0.95
    assert list(copy.classes_) == ["a", "b"]
    assert ((copy.decision_function(X) > 0) == (copy.predict(X) == "b")).all()
