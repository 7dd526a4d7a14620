"""What experiments share: fits that Ctrl-C ends, the output folder, figures and tables."""

import contextlib
import math
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtyping import ArrayLike
from matplotlib.figure import Figure

import jaxcode as jc
from jaxcode.core.method import Method
from jaxcode.experiments import CommandError

_TABLES: list[str] = []


def output_folder(path: Path) -> Path:
    """Make the folder and try writing to it, so that no long run ends unable to save."""
    path = path.expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise CommandError(
            f"Cannot write to folder '{path}': {error.strerror}. Choose another with --out."
        ) from error
    return path


def fit(label: str, method: Method, X: ArrayLike, **options: Any) -> jc.Fit:
    """`jc.fit`, which prints how it ended instead of warning, and passes Ctrl-C on."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jc.ConvergenceWarning)
        result = jc.fit(method, X, **options)
    if result.status == jc.Status.interrupted:
        raise KeyboardInterrupt
    print(f"{label}: {result.status} after {result.n_steps:,} steps", flush=True)
    return result


def save(figure: Figure, path: Path) -> None:
    """Write a figure, and say where."""
    figure.savefig(path, dpi=100, bbox_inches="tight")
    print(f"Wrote {path}", flush=True)


def save_atoms(
    models: Mapping[str, Any],
    path: Path,
    *,
    shape: tuple[int, int] | None = None,
    inches: float = 5,
    abreast: int = 3,
) -> None:
    """Write a mosaic of each model's atoms under its title."""
    columns, rows = min(len(models), abreast), math.ceil(len(models) / abreast)
    figure = Figure((inches * columns, (inches + 0.2) * rows), layout="constrained")
    for i, (title, model) in enumerate(models.items(), 1):
        jc.plot.atoms(model, shape, ax=figure.add_subplot(rows, columns, i), title=title)
    save(figure, path)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], note: str = "") -> None:
    """Print a Markdown table: names on the left, and numbers aligned right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = []
    for name, *numbers in (header, ["-" * width for width in widths], *rows):
        cells = [
            name.ljust(widths[0]),
            *(n.rjust(w) for n, w in zip(numbers, widths[1:], strict=True)),
        ]
        lines.append(f"| {' | '.join(cells)} |\n")
    _TABLES.append("".join(lines) + (f"\n{note}\n" if note else ""))
    print(f"\n{_TABLES[-1]}", flush=True)


@contextlib.contextmanager
def keeping_tables(path: Path) -> Iterator[None]:
    """Write the tables that the block prints, once it has printed them all."""
    _TABLES.clear()
    yield
    path.write_text("\n".join(_TABLES), encoding="utf-8")
    print(f"Wrote {path}", flush=True)
