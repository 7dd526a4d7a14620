"""Olshausen and Field (1996), and a classroom demonstration that varies one thing at a time."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxcode as jc
from jaxcode.experiments import report
from jaxcode.penalties import L1, Log, Penalty, Welsch

DATA_SETS = "natural", "faces", "cars"

_ATOMS = 192
_SIDE = 16
_BATCH = 100
_VARIANCE = 0.1
_SCALE = 0.316
_STEEPNESS = 2.2
_WEIGHT = 0.01 * _STEEPNESS
_SGD = optax.sgd(0.3)
_FACE_ATOMS = 24
# A Gabor function that explains less of an atom than this says nothing about its shape.
_GOOD_FIT = 0.8

_PUBLISHED = {
    "Residual": "10%",
    "Kurtosis": "20",
    "Entropy": "4.0",
    "Bandwidth": "1.1",
    "Aspect ratio": "1.3",
}
_PUBLISHED_RANDOM = {"Kurtosis": "7", "Entropy": "4.6"}


class _Split(NamedTuple):
    train: np.ndarray
    test: np.ndarray


class _Result(NamedTuple):
    model: jc.Dictionary
    scores: dict[str, str]


def run(out: Path, *, quick: bool = False) -> None:
    """Run every variation, write its figures in `out`, and print what it measures."""
    # All three load first, so that a failed download costs no fit.
    natural, faces, cars = jc.datasets.natural(), jc.datasets.faces(), jc.datasets.cars()
    key, steps = jax.random.key(0), 200 if quick else 10_000
    white = jc.images.whiten(natural)
    scenes, log = _patches(white, quick), Log(_WEIGHT, _SCALE)

    def learn(name: str, data: _Split, penalty: Penalty, steps: int = steps) -> _Result:
        method = jc.SparseCoding(_ATOMS, penalty, optimizer=_SGD, adapt_gain=True)
        fit = report.fit(name, method, data.train, key=key, batch_size=_BATCH, max_steps=steps)
        return _Result(fit.model, _measure(fit.model, data.test))

    # Even a quick run gives this one fit long enough for edge detectors to appear.
    main = learn("Scenes", scenes, log, max(steps, 4000))
    default = report.fit(
        "Default learner", jc.SparseCoding(_ATOMS, log), scenes.train, key=key, max_steps=steps
    ).model
    learners = {"Olshausen and Field's rule": main.model, "Default learner": default}
    report.save_atoms(learners, out / "sparse-coding-learners.png")

    variations: dict[str, _Result] = {}

    def vary(topic: str, cases: dict[str, _Result]) -> None:
        variations.update(cases)
        models = {name: result.model for name, result in cases.items()}
        report.save_atoms(models, out / f"sparse-coding-{topic}.png")

    others = {"Faces": faces, "Cars": cars}
    sources = {name: _patches(jc.images.whiten(images), quick) for name, images in others.items()}
    vary("images", {"Scenes": main} | {name: learn(name, X, log) for name, X in sources.items()})

    by_steepness = {}
    for steepness in (0.2, 1.5, _STEEPNESS, 5, 10, 100):
        name, penalty = f"Steepness {steepness}", Log(0.01 * steepness, _SCALE)
        by_steepness[name] = main if steepness == _STEEPNESS else learn(name, scenes, penalty)
    vary("steepness", by_steepness)

    functions = {"L1": L1(_WEIGHT / _SCALE), "Welsch": Welsch(_WEIGHT, _SCALE)}
    vary("functions", {"Log": main} | {f: learn(f, scenes, S) for f, S in functions.items()})

    raw = _patches(_standardised(natural), quick)
    vary("whitening", {"Scenes": main, "No whitening": learn("No whitening", raw, log, 3 * steps)})

    variations["Whole faces"] = _whole_faces(faces, steps, out)
    rebuilt = _rebuild(main.model, white[-1], out)

    _print_comparison(main, default, scenes.test, variations)
    columns = ["Residual", "Kurtosis", "Entropy", "Gabor-like"]
    rows = [[name, *(r.scores.get(c, "") for c in columns)] for name, r in variations.items()]
    report.print_table(["Variation", *columns], rows)
    report.print_table(["Coefficients kept", *rebuilt], [["Residual", *rebuilt.values()]])
    if quick:
        print("--quick stops the fits early. Leave it out for figures that compare.")


def _hold_out(images: np.ndarray) -> _Split:
    """Set aside the last fifth of the images. Among the faces, those are other people."""
    return _Split(*np.split(images, [len(images) * 4 // 5]))


def _patches(images: np.ndarray, quick: bool) -> _Split:
    (train, test), keys = _hold_out(images), jax.random.split(jax.random.key(1))
    return _Split(
        jc.images.sample_patches(train, 100_000, _SIDE, key=keys[0]),
        jc.images.sample_patches(test, 1000 if quick else 10_000, _SIDE, key=keys[1]),
    )


def _standardised(images: np.ndarray) -> np.ndarray:
    """The mean and variance of whitened images, without the filter."""
    centred = images - images.mean(axis=(1, 2), keepdims=True)
    return centred * _VARIANCE**0.5 / centred.std(axis=(1, 2), keepdims=True)


def _residual(X: np.ndarray, rebuilt: np.ndarray) -> str:
    return f"{np.mean((X - rebuilt) ** 2) / X.var():.1%}"


def _measure(model: jc.Dictionary, X: np.ndarray) -> dict[str, str]:
    Z = model.encode(X)
    rebuilt = np.asarray(model.decode(Z))
    gabor = jc.metrics.gabor_fit(model)
    good = gabor.r2 >= _GOOD_FIT
    scores = {
        "Residual": _residual(X, rebuilt),
        "RMS error": f"{np.mean((X - rebuilt) ** 2) ** 0.5:.4f}",
        "Kurtosis": f"{jc.metrics.kurtosis(Z):.1f}",
        "Entropy": f"{jc.metrics.entropy(Z):.2f}",
        "Gabor-like": f"{good.mean():.0%}",
    }
    if good.any():
        scores["Bandwidth"] = f"{np.median(gabor.bandwidth[good]):.2f}"
        scores["Aspect ratio"] = f"{np.median(gabor.aspect_ratio[good]):.2f}"
    return scores


def _whole_faces(faces: np.ndarray, steps: int, out: Path) -> _Result:
    """With so few samples, each step sees them all, and the defaults replace the paper's rule."""
    train, test = _hold_out(faces.reshape(len(faces), -1))
    train, test = train - train.mean(axis=0), test - train.mean(axis=0)
    method = jc.SparseCoding(_FACE_ATOMS)
    model = report.fit("Whole faces", method, train, key=jax.random.key(0), max_steps=steps).model
    path, (_, height, width) = out / "sparse-coding-whole-faces.png", faces.shape
    report.save_atoms({"Whole faces": model}, path, shape=(height, width), inches=7)
    return _Result(model, {"Residual": _residual(test, np.asarray(model.reconstruct(test)))})


def _rebuild(model: jc.Dictionary, image: np.ndarray, out: Path) -> dict[str, str]:
    """Draw an image from the largest coefficients of each tile, and return the residuals."""
    Z = np.asarray(model.encode(jc.images.to_patches(image, _SIDE, stride=_SIDE)))
    rank = np.argsort(np.argsort(-np.abs(Z), axis=1), axis=1)
    pictures, residuals = {"Whitened original": image}, {}
    for n in (10, 20, 30, 40, 50):
        tiles = model.decode(np.where(rank < n, Z, 0))
        rebuilt = np.asarray(jc.images.from_patches(tiles, image.shape, _SIDE, stride=_SIDE))
        residuals[str(n)] = _residual(image, rebuilt)
        pictures[f"{n} coefficients: residual {residuals[str(n)]}"] = rebuilt

    figure, limit = Figure((11, 9), layout="constrained"), 3 * _VARIANCE**0.5
    for i, (title, picture) in enumerate(pictures.items(), 1):
        ax = figure.add_subplot(3, 2, i, title=title)
        ax.imshow(picture, "gray", vmin=-limit, vmax=limit)
        ax.set_axis_off()
    report.save(figure, out / "sparse-coding-rebuilt.png")
    return residuals


def _print_comparison(
    main: _Result, default: jc.Dictionary, X: np.ndarray, variations: dict[str, _Result]
) -> None:
    noise = jax.random.normal(jax.random.key(2), default.components.shape, default.components.dtype)
    random = jc.Dictionary(noise, default.penalty, default.constraint).project()
    scores = {
        "Published": _PUBLISHED,
        "Ours, the paper's rule": main.scores,
        "Ours, default learner": _measure(default, X),
        "Published, random atoms": _PUBLISHED_RANDOM,
        "Ours, random atoms": _measure(random, X),
    }
    report.print_table(
        ["Held-out scenes", *_PUBLISHED],
        [[name, *(row.get(column, "") for column in _PUBLISHED)] for name, row in scores.items()],
        "Entropy is in bits and bandwidth in octaves. The entropy's bin width is our own choice,\n"
        "so only the difference between learned and random atoms compares.",
    )
    published = {"L1": "0.471", "Log": "0.504"}
    report.print_table(
        ["Function", "Published mean error", "Our RMS error"],
        [[name, error, variations[name].scores["RMS error"]] for name, error in published.items()],
        "The units of the published errors are unknown, so only their order compares.",
    )
