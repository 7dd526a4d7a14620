"""Lee and Seung (1997): four codes for handwritten digits, and a classifier made from each."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage

import jaxcode as jc
from jaxcode.core.method import Method
from jaxcode.experiments import report

Digits = Float[np.ndarray, "n 256"]

DATA_SETS = ("usps",)

_CODES = {"VQ": jc.VQ, "Affine": jc.Affine, "Convex": jc.Convex, "Conic": jc.Conic}
_PUBLISHED = {("Affine", 25): 111, ("Convex", 25): 113, ("Convex", 100): 89, ("Conic", 25): 138}
_SHIFTS = (0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)


def run(out: Path, *, quick: bool = False) -> None:
    """Draw the atoms for one digit, and print the codes' sparsity and the test errors."""
    usps = jc.datasets.usps()
    keys = [jax.random.key(seed) for seed in range(1 if quick else 5)]

    twos = usps.X_train[usps.y_train == 2]
    models = {
        name: report.fit(name, make(25), twos, key=keys[0]).model for name, make in _CODES.items()
    }
    report.save_atoms(models, out / "convex-conic-atoms.png", inches=3, abreast=4)
    rows = [
        [
            name,
            f"{25 * (1 - jc.metrics.sparsity(model.encode(twos))):.1f}",
            f"{model.loss(twos):.2f}",
        ]
        for name, model in models.items()
    ]
    report.print_table(["Code", "Nonzeros of 25", "Loss"], rows)

    def test_errors(
        name: str, method: Method, X: Digits, y: np.ndarray, test: Digits, **options: Any
    ) -> str:
        classifier = jc.ReconstructionClassifier(method)
        fits = (report.fit(name, classifier, X, labels=y, key=key, **options) for key in keys)
        errors = [int(np.sum(fit.model.predict(test) != usps.y_test)) for fit in fits]
        return f"{np.median(errors):.0f} ({min(errors)} to {max(errors)})"

    rows = [
        [
            f"{name}, {k}",
            str(_PUBLISHED.get((name, k), "")),
            test_errors(f"{name}({k})", make(k), usps.X_train, usps.y_train, usps.X_test),
        ]
        for name, make in _CODES.items()
        for k in ((25,) if quick else (25, 50, 100))
    ]
    if not quick:
        X, y = with_shifts(blurred(usps.X_train, 0.75), usps.y_train)
        test = blurred(usps.X_test, 0.75)
        errors = test_errors("Convex(250)", jc.Convex(250), X, y, test, max_steps=12)
        rows.append(["Convex, 250, blurred and shifted", "", errors])
    report.print_table(
        ["Code, atoms", "Published", "Ours"],
        rows,
        f"Errors on {len(usps.y_test):,} test digits: median and range over {len(keys)} key(s).\n"
        "The published affine figure is for PCA.",
    )


def blurred(X: Digits, sigma: float) -> Digits:
    """Each digit under a Gaussian blur of `sigma` pixels."""
    images = ndimage.gaussian_filter(X.reshape(-1, 16, 16), (0, sigma, sigma), mode="constant")
    return images.reshape(X.shape)


def with_shifts(X: Digits, y: Int[np.ndarray, " n"]) -> tuple[Digits, Int[np.ndarray, " m"]]:
    """The digits, and copies moved by one pixel up, down, left and right."""
    copies = [ndimage.shift(X.reshape(-1, 16, 16), (0, *shift), order=0) for shift in _SHIFTS]
    return np.concatenate(copies).reshape(-1, X.shape[1]), np.tile(y, len(_SHIFTS))
