"""Lappalainen and Honkela (2000): eight sources, the number of sources, and a helix."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxcode as jc
from jaxcode.core.method import Method
from jaxcode.datasets import Mixture
from jaxcode.experiments import report
from jaxcode.losses import Unknowns

DATA_SETS = ()

_TRAIN = 1000
_SHORT_STEPS = 200
_PUBLISHED = {
    "Linear FastICA": "0.7",
    "NFA, short, then ICA": "13.2",
    "NFA, long, then ICA": "14.9",
    "NIFA": "17.3",
}
_KEY = jax.random.key


def run(out: Path, *, quick: bool = False) -> None:
    """Write the figures in `out`, and print the signal-to-noise ratios and the costs."""
    _eight_sources(out, quick)
    _number_of_sources(out, quick)
    _helix(out)


def _estimates(data: Mixture, quick: bool) -> dict[str, jax.Array]:
    """Each method's sources for all the rows, having learned from the first thousand."""

    def codes(name: str, method: Method, X: jax.Array, **options: Any) -> jax.Array:
        return report.fit(name, method, X[:_TRAIN], key=_KEY(0), **options).model.encode(X)

    def rotated(X: jax.Array) -> jax.Array:
        return codes("ICA", jc.ICA(8, solver="fastica"), X)

    true = _true_network(data).encode(data.X)
    found = {
        "Linear FastICA": rotated(data.X),
        "NFA, short, then ICA": rotated(
            codes("NFA", jc.NonlinearFA(8), data.X, max_steps=_SHORT_STEPS)
        ),
        "NFA, long, then ICA": rotated(codes("NFA", jc.NonlinearFA(8), data.X)),
        "NIFA": codes("NIFA", jc.NonlinearIFA(8), data.X),
    }
    if not quick:
        found["NIFA, tanh"] = codes("NIFA", jc.NonlinearIFA(8, activation="tanh"), data.X)
        paper = jc.NonlinearIFA(8, activation="tanh", factorial=True)
        found["NIFA, tanh, factorial"] = codes("NIFA", paper, data.X)
    return found | {"True network, then ICA": rotated(true), "True network": true}


def _true_network(data: Mixture) -> jc.BayesianNetwork:
    assert data.layers is not None
    unknowns = Unknowns.known(*data.layers, noise_std=0.1, activation="asinh")
    zeros, used = jnp.zeros_like(data.X[0]), jnp.ones(data.sources.shape[1], bool)
    return jc.BayesianNetwork(zeros, zeros, unknowns, zeros + 1, jnp.float32(_TRAIN), used, False)


def _eight_sources(out: Path, quick: bool) -> None:
    ratios: dict[str, list[list[float]]] = {}
    for seed in range(1 if quick else 5):
        data = jc.datasets.independent_factors(2 * _TRAIN, key=_KEY(100 + seed))
        found = _estimates(data, quick)
        for name, Z in found.items():
            halves = zip(
                np.split(np.asarray(Z), 2), np.split(np.asarray(data.sources), 2), strict=True
            )
            ratios.setdefault(name, []).append([float(jc.metrics.source_snr(*h)) for h in halves])
        if seed == 0:
            figure = Figure((11, 7.2), layout="constrained")
            for ax, name in zip(figure.subplots(len(_PUBLISHED)), _PUBLISHED, strict=True):
                title = f"{name}: {ratios[name][0][0]:.1f} dB"
                jc.plot.scatter(
                    found[name][:_TRAIN], data.sources[:_TRAIN], ax=ax, columns=8, title=title
                )
            report.save(figure, out / "nonlinear-ica-sources.png")
    rows = [
        [
            name,
            _PUBLISHED.get(name, ""),
            *(f"{snr:.1f}" for snr in np.median(found, axis=0)),
            " ".join(f"{snr:.1f}" for snr, _ in found),
        ]
        for name, found in ratios.items()
    ]
    report.print_table(
        ["SNR in dB", "Published", "Median", "On new samples", "Each generator"],
        rows,
        "The generator's weight scales and the SNR formula are ours: the paper gives neither.",
    )


def _number_of_sources(out: Path, quick: bool) -> None:
    sizes, seeds = (4, 5) if quick else (3, 4, 5, 6, 7), range(1 if quick else 5)
    sets = [jc.datasets.gaussian_factors(key=_KEY(200 + seed)).X for seed in seeds]
    costs, rows = [], []
    for k in sizes:
        fits = [report.fit(f"NFA({k})", jc.NonlinearFA(k), X, key=_KEY(0)) for X in sets]
        costs.append([float(fit.history[-1]) for fit in fits])
        used = np.median([fit.model.active_sources.sum() for fit in fits])
        noise = np.median([fit.model.noise_std.mean() for fit in fits])
        rows.append([str(k), f"{np.median(costs[-1]):.2f}", f"{used:g}", f"{noise:.3f}"])
    figure = Figure((5, 3.5), layout="constrained")
    ax = figure.add_subplot(xlabel="sources", ylabel="cost, nats a sample", xticks=sizes)
    ax.plot(sizes, costs, "o-")
    report.save(figure, out / "nonlinear-ica-cost.png")
    best = np.take(sizes, np.argmin(costs, axis=0)).tolist()
    note = f"Five sources and noise of 0.1; medians. The lowest cost of each generator: {best}."
    report.print_table(["Sources", "Cost", "In use", "Noise"], rows, note)


def _helix(out: Path) -> None:
    X = jc.datasets.helix(key=_KEY(300)).X
    model = report.fit("Helix", jc.NonlinearFA(1), X, key=_KEY(0), restarts=4).model
    codes = model.encode(X)
    curve = model.decode(np.linspace(codes.min(), codes.max(), 1000)[:, None])
    figure = Figure((5, 5), layout="constrained")
    ax = figure.add_subplot(projection="3d")
    ax.plot(*X.T, ".", markersize=2)
    ax.plot(*curve.T)
    report.save(figure, out / "nonlinear-ica-helix.png")
    print("Helix, with noise of 0.05. Found:", ", ".join(f"{std:.3f}" for std in model.noise_std))
