"""ICA on natural images beside sparse coding, on a foetal heartbeat, and on three mixed sounds."""

import timeit
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy.io import wavfile

import jaxcode as jc
from jaxcode.datasets import Recording
from jaxcode.experiments import report

DATA_SETS = "natural", "foetal_ecg", "cocktail"

_SIDE = 12
_DIMENSIONS = 64
_TEST_PATCHES = 10_000


def run(out: Path, *, quick: bool = False) -> None:
    """Write the figures and the unmixed sounds in `out`, and print what they measure."""
    scenes, ecg, sounds = jc.datasets.natural(), jc.datasets.foetal_ecg(), jc.datasets.cocktail()
    _filters(scenes, out, quick)
    _heartbeats(ecg, out)
    _cocktail(sounds, out)


def _filters(scenes: np.ndarray, out: Path, quick: bool) -> None:
    key, white = jax.random.key(0), jc.images.whiten(scenes)
    train = jc.images.sample_patches(white[:10], 10_000 if quick else 50_000, _SIDE, key=key)
    test = jc.images.sample_patches(white[10:], _TEST_PATCHES, _SIDE, key=key)
    k = _DIMENSIONS
    methods = {
        "PCA": jc.PCA(k),
        "ICA": jc.ICA(k),
        "Orthonormal ICA": jc.OrthonormalICA(k, n_dimensions=k),
        "Subspaces of 4": jc.OrthonormalICA(k, group_size=4, n_dimensions=k),
        "RICA": jc.RICA(144, n_dimensions=k),
        "Sparse coding": jc.SparseCoding(144),
    }
    steps = 60 if quick else None
    models = {
        name: report.fit(name, method, train, key=key, max_steps=steps).model
        for name, method in methods.items()
    }
    filters = {name: getattr(model, "filters", model) for name, model in models.items()}
    report.save_atoms(filters, out / "ica-filters.png", inches=3.3)
    report.save_atoms(models, out / "ica-components.png", inches=3.3)
    rows = [
        [
            name,
            str(len(model.components)),
            f"{np.mean(jc.metrics.gabor_fit(model).r2 > 0.8):.0%}",
            f"{jc.metrics.kurtosis(model.encode(test)):.1f}",
            f"{1e3 * _encoding_seconds(model, test):.1f} ms",
        ]
        for name, model in models.items()
    ]
    header = ["Method", "Components", "Gabor-like", "Kurtosis", "Encoding"]
    report.print_table(header, rows, f"Encoding is warm, for {_TEST_PATCHES:,} held-out patches.")


def _encoding_seconds(model: Any, X: np.ndarray) -> float:
    return min(timeit.repeat(lambda: model.encode(X).block_until_ready(), number=1, repeat=5))


def _heartbeats(ecg: Recording, out: Path) -> None:
    sources = report.fit("ECG", jc.ICA(), ecg.X, key=jax.random.key(0)).model.encode(ecg.X)
    rhythms = [beats_a_minute(source, ecg.rate) for source in np.asarray(sources).T]
    labels = ["no beat" if rate is None else f"{rate:.0f} a minute" for rate in rhythms]
    figure = Figure((12, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    jc.plot.signals(ecg.X, ecg.rate, ax=left, title="Leads")
    jc.plot.signals(sources, ecg.rate, ax=right, labels=labels, title="Independent components")
    report.save(figure, out / "ica-heartbeats.png")
    report.print_table(["Component", "Rhythm"], [[str(i), label] for i, label in enumerate(labels)])


def beats_a_minute(signal: Float[np.ndarray, " time"], rate: float) -> float | None:
    """The rhythm, from 50 to 200, at which a signal's power repeats most; None if none."""
    width = round(0.04 * rate)  # about one beat's spike
    power = np.convolve(signal**2, np.ones(width), "same")
    power -= power.mean()
    echo = np.correlate(power, power, "full")[len(power) - 1 :]
    shortest, longest = round(60 * rate / 200), round(60 * rate / 50)
    lag = shortest + int(np.argmax(echo[shortest:longest]))
    return 60 * rate / lag if echo[lag] - echo[:lag].min() > 0.25 * echo[0] else None


def _cocktail(sounds: Recording, out: Path) -> None:
    mixed = sounds.X @ np.random.default_rng(0).normal(size=(3, 3))
    found = report.fit("Sounds", jc.ICA(), mixed, key=jax.random.key(0)).model.encode(mixed)
    figure = Figure((12, 6), layout="constrained")
    panels = figure.subplot_mosaic("ab;cc")
    jc.plot.signals(mixed, sounds.rate, ax=panels["a"], title="Mixed")
    jc.plot.signals(found, sounds.rate, ax=panels["b"], title="Unmixed")
    jc.plot.scatter(found, sounds.X, ax=panels["c"])
    report.save(figure, out / "ica-sounds.png")
    for name, signals in (("mixed", mixed), ("unmixed", np.asarray(found))):
        for i, signal in enumerate(signals.T, 1):
            samples = (32767 * signal / np.abs(signal).max()).astype(np.int16)
            wavfile.write(out / f"ica-{name}-{i}.wav", int(sounds.rate), samples)
    rows = [
        [
            name,
            *(f"{snr:.1f}" for snr in np.ravel(jc.metrics.source_snr(Z, sounds.X, average=False))),
        ]
        for name, Z in (("Mixed", mixed), ("Unmixed", found))
    ]
    report.print_table(["SNR in dB", "Sound 1", "Sound 2", "Sound 3"], rows)
