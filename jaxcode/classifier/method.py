"""The classifier's settings, and the checks on its labels."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxcode.classifier.learner import ByClass, PerClass
from jaxcode.classifier.model import Classifier
from jaxcode.core import arguments, devices
from jaxcode.core.batches import Data
from jaxcode.core.method import Learner, Method
from jaxcode.core.trees import is_traced, with_fields


class ReconstructionClassifier(Method):
    """Fit `method` to each class. Pass `labels=` to `fit`; `restarts` are chosen class by class.

    Args:
        method: the model of a class, such as `Convex(25)`.
        ensemble: how many models to fit to each class, from different starts.
        n_classes: needed only when the labels are traced. They must then count from zero.
    """

    method: Method
    ensemble: int = eqx.field(static=True)
    classes: tuple[Any, ...] | None = eqx.field(static=True)
    largest_class: int = eqx.field(static=True)

    def __init__(self, method: Method, *, ensemble: int = 1, n_classes: int | None = None):
        if not isinstance(method, Method) or isinstance(method, ReconstructionClassifier):
            raise ValueError(f"method must be a method, such as Convex(25), not {method!r}.")
        self.method = method
        self.ensemble = arguments.count(ensemble, "ensemble")
        self.classes = (
            None if n_classes is None else tuple(range(arguments.count(n_classes, "n_classes")))
        )
        self.largest_class = 0

    def _origin(self, data: Data) -> Array | None:
        return self.method._origin(data)

    def _reads_files(self, shape: tuple[int, ...]) -> bool:
        return False

    def _label(self, data: Data, labels: Any) -> tuple[Self, Data]:
        if labels is None:
            raise ValueError("A classifier needs labels; pass labels=y to fit.")
        labels = labels if is_traced(labels) else np.asarray(labels)
        if labels.shape != data.X.shape[:1]:
            raise ValueError(
                f"labels has shape {labels.shape}; pass one a row, {data.X.shape[:1]}."
            )
        if not is_traced(labels):
            classes, labels = _number_classes(labels, self.classes, data.weights)
            largest = int(np.bincount(labels + 1)[1:].max())
        elif self.classes is None:
            raise ValueError("Traced labels hide how many classes there are; pass n_classes=.")
        else:
            classes, largest = self.classes, len(labels)
        method = with_fields(self, classes=classes, largest_class=largest)
        return method, data._replace(labels=labels.astype(np.int32))

    def _check(self, data: Data, init: Any, origin: Array | None) -> Any:
        if not isinstance(init, Classifier):
            return self.method._check(data, init, origin)
        if init.classes != self.classes:
            raise ValueError(f"init has the classes {init.classes}; this fit needs {self.classes}.")
        starts = [self.method._check(data, init.of_class(c), origin) for c in init.classes]
        return PerClass(jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts))

    def _is_valid(self, data: Data) -> Bool[Array, ""]:
        assert self.classes is not None
        assert data.labels is not None
        known = (data.labels >= 0) & (data.labels < len(self.classes))
        shares = jax.ops.segment_sum(data.shares, data.labels, len(self.classes))
        return self.method._is_valid(data) & (known | (data.shares == 0)).all() & (shares.min() > 0)

    def _learner(self, data: Data, batch_size: int | None) -> Learner:
        assert self.classes is not None
        size = self.largest_class
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct((size, *a.shape[1:]), a.dtype), data)
        shapes = data if devices.is_spread(data.X) else shapes
        return ByClass(
            self.method._class_learner(shapes, batch_size), self.classes, size, self.ensemble
        )


def _number_classes(labels: np.ndarray, classes: Any, weights: Any) -> tuple[tuple, np.ndarray]:
    """The classes that have weight, and each row's place among them, or −1."""
    values = labels.tolist()
    for row, label in enumerate(values):
        if not isinstance(label, bool | int | float | str) or label != label:
            raise ValueError(f"labels[{row}] is {label!r}; give each row a number or a name.")
    counted = weights is not None and not is_traced(weights)
    try:
        found = tuple(sorted(set(labels[np.asarray(weights) > 0].tolist() if counted else values)))
    except TypeError as error:
        raise ValueError("labels mixes numbers and names; use one kind.") from error
    if classes is not None and found != classes:
        raise ValueError(f"labels has the classes {found}, but n_classes asks for {classes}.")
    places = {label: place for place, label in enumerate(found)}
    return found, np.array([places.get(label, -1) for label in values])
