"""Hochreiter and Schmidhuber (1999): the bars, clean and noisy, and patches of a photograph."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxcode as jc
from jaxcode.core.method import Method
from jaxcode.core.trees import take
from jaxcode.datasets import Bars
from jaxcode.experiments import report

DATA_SETS = ()

# The paper's targets are 1.4 times the data, and its errors are measured on them.
_GAIN = 1.4
_RIGHT = 0.3


class _Task(NamedTuple):
    noisy: bool
    tolerated_error: float
    weight_step: float
    least_correlation: float
    published: dict[str, str]


_TASKS = {
    "clean": _Task(
        False,
        0.16,
        0.001,
        0.95,
        {
            "Paper's procedure": "10 units, error 0.11, 1 wrong, 1.22 bits",
            "Backpropagation, 25": "error 0.19",
            "Backpropagation, 15": "error 0.24",
            "Backpropagation, 10": "error 0.31",
            "PCA, 10": "1.43 bits",
            "ICA, 10": "1.44 bits",
        },
    ),
    "noisy": _Task(
        True,
        2.5,
        0.01,
        0.8,
        {
            "Paper's procedure": "10 units, error 2.5, 1.37 bits",
            "PCA, 10": "1.66 bits",
            "ICA, 10": "1.68 bits",
        },
    ),
}


def run(out: Path, *, quick: bool = False) -> None:
    """Draw the weights, and print each method's medians over the trials."""
    for name, task in _TASKS.items():
        _bars(name, task, out, quick)
    patches = jc.images.sample_patches(jc.datasets.photograph(), 2000, 5, key=jax.random.key(0))
    patches -= patches.mean(axis=1, keepdims=True)
    variance, models = patches.var(axis=0).sum(), {}
    for name, target in (("Default target", None), ("Target of 25%", 0.25 * variance)):
        method = jc.Lococode(25, target_error=target)
        model = report.fit("Patches", method, patches, key=jax.random.key(0)).model
        error = np.sum((model.reconstruct(patches) - patches) ** 2, axis=1).mean() / variance
        models[f"{name}\n{model.active.sum()} units, error {error:.0%}"] = model
    _save_weights(models, out / "lococode-patches.png")


def _bars(name: str, task: _Task, out: Path, quick: bool) -> None:
    keys = jax.random.split(jax.random.key(int(task.noisy)), (3, 2 if quick else 10))
    train, test = (
        jax.vmap(lambda key: jc.datasets.bars(noisy=task.noisy, key=key))(row) for row in keys[:2]
    )

    def one_by_one(label: str, method: Method) -> list[Any]:
        pairs = zip(train.X, keys[2], strict=True)
        return [report.fit(label, method, X, key=key).model for X, key in pairs]

    # Its steps are too small to occupy a processor, so the trials run side by side.
    paper = jc.PublishedLococode(25, task.tolerated_error, task.weight_step)
    epochs = 100 if quick else 5000
    fits = jax.jit(jax.vmap(lambda X, key: jc.fit(paper, X, key=key, max_steps=epochs, tol=0)))
    stacked = fits(train.X, keys[2]).model
    models = {"Paper's procedure": [take(stacked, i) for i in range(len(train.X))]}
    methods: dict[str, Method] = {"Lococode, 25": jc.Lococode(25)}
    methods |= {
        f"Backpropagation, {k}": jc.Autoencoder(k) for k in ((10,) if quick else (25, 15, 10))
    }
    methods |= {f"{kind.__name__}, {k}": kind(k) for kind in (jc.PCA, jc.ICA) for k in (10, 15)}
    models |= {label: one_by_one(label, method) for label, method in methods.items()}

    shown = "Lococode, 25", "Paper's procedure", "Backpropagation, 10", "ICA, 10"
    _save_weights({label: models[label][0] for label in shown}, out / f"lococode-{name}.png")
    rows = []
    for label, trials in models.items():
        scores = np.array(
            [_score(model, take(train, i), take(test, i), task) for i, model in enumerate(trials)]
        )
        units, found, error, wrong, bits = np.median(scores, axis=0)
        exact = np.sum((scores[:, 0] == 10) & (scores[:, 1] == 10))
        cells = f"{units:g}", f"{found:g}", f"{exact}", f"{error:.2f}", f"{wrong:g}", f"{bits:.2f}"
        rows.append([label, *cells, task.published.get(label, "")])
    header = [f"Bars, {name}", "Units", "Bars", "Exact", "Error", "Wrong", "Bits", "Published"]
    report.print_table(header, rows, f"Medians of {len(train.X)} trials; Exact counts trials.")


def _score(model: Any, train: Bars, test: Bars, task: _Task) -> tuple[float, ...]:
    """Units left, bars found, training error, test samples wrong, and bits a pixel."""
    model = model.compact() if isinstance(model, jc.Network) else model
    codes = model.encode(train.X)
    found = np.sum(jc.metrics.match_sources(codes, train.causes).cosine >= task.least_correlation)
    error = _GAIN**2 * np.mean(np.sum((model.decode(codes) - train.X) ** 2, axis=1))
    wrong = np.sum(_GAIN * np.abs(model.reconstruct(test.X) - test.X).max(axis=1) > _RIGHT)
    bits = jc.metrics.bits_per_pixel(codes, model.encode(test.X), train.X.shape[1])
    return codes.shape[1], float(found), float(error), float(wrong), bits


def _save_weights(models: dict[str, Any], path: Path) -> None:
    """Hinton diagrams: each model's incoming weights above its outgoing ones."""
    figure = Figure((3.2 * len(models), 6.6), layout="constrained")
    panels = figure.subplots(2, len(models), squeeze=False)
    for (above, below), (title, model) in zip(panels.T, models.items(), strict=True):
        incoming = model.encoder if isinstance(model, jc.Network) else model.filters
        jc.plot.hinton(incoming, ax=above, columns=5, title=f"{title}\nincoming")
        jc.plot.hinton(model, ax=below, columns=5, title="outgoing")
    report.save(figure, path)
