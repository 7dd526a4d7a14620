"""Any method as a scikit-learn transformer or classifier. This module needs scikit-learn."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import joblib
import numpy as np
from sklearn import base
from sklearn.utils import Tags, assert_all_finite, check_array, check_random_state, multiclass
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from jaxcode.classifier import ReconstructionClassifier
from jaxcode.core import sparse, stored
from jaxcode.core.fitting import fit
from jaxcode.core.method import Method
from jaxcode.dictionary import NMF, VQ, Archetypes, Convex
from jaxcode.penalties import Penalty

__all__ = ["Classifier", "Transformer"]

# Arguments that are stored under another name.
_FIELDS = {"loss": "beta"}


class _Estimator(base.BaseEstimator):
    """The parameters, input checks and fit that both estimators share."""

    def __init__(
        self,
        method: Method,
        *,
        random_state: Any = 0,
        restarts: int = 1,
        max_steps: int | None = None,
        tol: float | None = None,
        batch_size: int | None = None,
        allow_nan: bool = False,
    ):
        self.method = method
        self.random_state = random_state
        self.restarts = restarts
        self.max_steps = max_steps
        self.tol = tol
        self.batch_size = batch_size
        self.allow_nan = allow_nan

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters; if `deep`, also the method's, such as `method__n_components`."""
        return super().get_params(False) | (_nested("method", self.method) if deep else {})

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Changing one of the method's replaces the method, which is immutable."""
        inner = {name: params.pop(name) for name in list(params) if name.startswith("method__")}
        super().set_params(**params)
        self.method = _rebuilt("method", self.method, inner)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.allow_nan
        tags.input_tags.positive_only = isinstance(self._own_method, NMF)
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        if getattr(self._own_method, "optimizer", None) is not None:  # pickle refuses closures
            wrapped = joblib.wrap_non_picklable_objects(self.method, keep_wrapper=False)
            return state | {"method": wrapped}
        return state

    @property
    def _own_method(self) -> Any:
        """The method, or that of each class."""
        return getattr(self.method, "method", self.method)

    def _fit(self, method: Method, X: Any, **options: Any) -> None:
        key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
        options |= {
            name: getattr(self, name) for name in ("restarts", "max_steps", "tol", "batch_size")
        }
        result = self._call(lambda X, mask: fit(method, X, key=key, mask=mask, **options), X)
        self.model_, self.status_, self.n_iter_ = result.model, result.status, result.n_steps

    def _rows(self, X: Any, *y: Any, reset: bool = False) -> Any:
        """`validate_data`, which also compares column labels that are not text."""
        if not reset:
            check_is_fitted(self, "model_")
        takes_sparse = "csr" if self.__sklearn_tags__().input_tags.sparse else False
        options: Any = {"accept_sparse": takes_sparse, "ensure_all_finite": False}
        found = validate_data(self, X, *y, reset=reset, **options)
        columns = list(X.columns) if hasattr(X, "columns") else None
        if reset:
            self._columns = columns
        elif columns and self._columns and list(map(str, columns)) != list(map(str, self._columns)):
            raise ValueError("The columns of X must be those seen in fit, in the same order.")
        return X if stored.is_large(X) and not y else found

    def _call(self, function: Callable[..., Any], X: Any) -> Any:
        """`function(X, mask=...)`, with refusals in the words that scikit-learn's users know."""
        missing = self.allow_nan and not sparse.is_scipy(X) and np.isnan(X)
        try:
            return function(X, mask=~missing if np.any(missing) else None)
        except ValueError as error:
            assert_all_finite(X, allow_nan=self.allow_nan, input_name="X")
            if isinstance(self._own_method, NMF):
                check_non_negative(X, "NMF")
            raise ValueError(
                f"{error} (n_samples={X.shape[0]}, n_features={X.shape[1]})"
            ) from error


class Transformer(base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, _Estimator):
    """Learn a code with `method`, and `transform` rows into it.

    Args:
        method: what to learn, such as `NMF(8)`. Its arguments are parameters too.
        random_state: a seed, a NumPy `RandomState`, or None for a new key each time.
        restarts, max_steps, tol, batch_size: as for `jaxcode.fit`.
        allow_nan: whether NaN marks a missing entry, for methods that take a mask.

    After `fit`, `model_` is the jaxcode model; there are also `components_`, `status_`, `n_iter_`.
    """

    def fit(self, X: Any, y: Any = None, *, weights: Any = None) -> Self:
        """Learn from the rows of `X`, each counted by its `weights`."""
        if isinstance(self.method, ReconstructionClassifier):
            raise ValueError("method is a classifier; use jaxcode.sklearn.Classifier.")
        self._fit(self.method, self._rows(X, reset=True), weights=weights)
        self.components_ = np.array(self.model_.components)
        self._n_features_out = len(self.components_)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The code of each row."""
        X = self._rows(X)
        return np.array(self._call(self.model_.encode, X))

    def inverse_transform(self, Z: Any) -> np.ndarray:
        """The rows that codes stand for."""
        names, columns = list(self.get_feature_names_out()), list(getattr(Z, "columns", ()))
        if columns and columns not in (names, list(range(len(names)))):
            raise ValueError(f"The columns of Z must be {names}, in that order.")
        return np.array(self.model_.decode(check_array(Z)))

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the model's loss, so that higher is better."""
        X = self._rows(X)
        return -float(self._call(self.model_.loss, X))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The method's name and a number, such as `nmf0`."""
        size, prefix = (
            len(super().get_feature_names_out(input_features)),
            type(self.method).__name__,
        )
        return np.array([f"{prefix.lower()}{i}" for i in range(size)], object)

    def __sklearn_tags__(self) -> Any:
        tags: Any = super().__sklearn_tags__()
        tags.input_tags.sparse = getattr(self.method, "_takes_sparse", False)
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


class Classifier(base.ClassifierMixin, _Estimator):
    """Give each row to the class whose model rebuilds it best.

    `method` is the model of one class, such as `Convex(25)`, or a whole `ReconstructionClassifier`.
    The other parameters are those of `Transformer`.
    """

    def fit(self, X: Any, y: Any, *, weights: Any = None) -> Self:
        """Learn a model of each class in `y`."""
        X, y = self._rows(X, y, reset=True)
        multiclass.check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        method = self.method
        if not isinstance(method, ReconstructionClassifier):
            method = ReconstructionClassifier(method)
        self._fit(method, X, labels=labels, weights=weights)
        self.classes_ = classes[list(self.model_.classes)]
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Minus each class's reconstruction error; for two classes, the second's lead."""
        errors = self._errors(X)
        return errors[:, 0] - errors[:, 1] if errors.shape[1] == 2 else -errors

    def predict(self, X: Any) -> np.ndarray:
        """The class of each row."""
        best = self._errors(X).argmin(axis=1)
        return self.classes_[best]

    def _errors(self, X: Any) -> np.ndarray:
        X = self._rows(X)
        return np.asarray(self._call(self.model_.errors, X))

    def __sklearn_tags__(self) -> Any:
        tags: Any = super().__sklearn_tags__()
        # Flats and cones have no end, so in scikit-learn's few dimensions they overlap.
        tags.classifier_tags.poor_score = not isinstance(self._own_method, VQ | Convex | Archetypes)
        return tags


def _arguments(settings: Any) -> dict[str, Any]:
    """What would build this method or penalty again."""
    if not isinstance(settings, Method | Penalty):
        return {}
    names = inspect.signature(type(settings).__init__).parameters
    fields = {name: name if hasattr(settings, name) else _FIELDS.get(name, name) for name in names}
    return {name: getattr(settings, at) for name, at in fields.items() if hasattr(settings, at)}


def _nested(prefix: str, settings: Any) -> dict[str, Any]:
    params = {}
    for name, value in _arguments(settings).items():
        params |= {f"{prefix}__{name}": value} | _nested(f"{prefix}__{name}", value)
    return params


def _rebuilt(prefix: str, settings: Any, params: dict[str, Any]) -> Any:
    """`settings` with the `params` whose names begin with `prefix`."""
    old, arguments = _arguments(settings), {}
    for name in params:
        if name.startswith(f"{prefix}__") and name[len(prefix) + 2 :].split("__")[0] not in old:
            raise ValueError(
                f"Invalid parameter {name!r}; {prefix} has {', '.join(old) or 'none'}."
            )
    for name, value in old.items():
        path = f"{prefix}__{name}"
        arguments[name] = _rebuilt(path, params.get(path, value), params)
    unchanged = all(arguments[name] is value for name, value in old.items())
    return settings if unchanged else type(settings)(**arguments)
