"""`jaxcode demo`: learn edge detectors from photographs, on default settings."""

from pathlib import Path

import jax
import numpy as np

import jaxcode as jc
from jaxcode.experiments import CommandError, report

_ATOMS = 256
_SIDE = 16
_BORDER = 4
_PATCHES = 50_000
# At a camera's full size, a patch would hold little but blur and sensor noise.
_MAX_SIDE = 768
# More would only make a whole photo library slow to load.
_MAX_IMAGES = 100
# With fewer different patches than this, the atoms would merely copy them.
_FEWEST_PATCHES = 4 * _ATOMS


def run(folder: Path | None, out: Path) -> None:
    """Learn from the images in `folder`, or from a bundled one, and write `atoms.png` in `out`."""
    images = [jc.images.whiten(jc.datasets.photograph())] if folder is None else _whitened(folder)
    source = "1 image" if len(images) == 1 else f"{len(images):,} images"
    print(f"Learning {_ATOMS} atoms from {_PATCHES:,} patches of {source}", flush=True)

    sample_key, fit_key = jax.random.split(jax.random.key(0))
    X = jc.images.sample_patches(images, _PATCHES, _SIDE, key=sample_key, border=_BORDER)
    model = report.fit("Sparse coding", jc.SparseCoding(_ATOMS), X, key=fit_key).model
    title = f"{_ATOMS} atoms of {_SIDE}x{_SIDE} pixels, learned from {source}"
    report.save_atoms({title: model}, out / "atoms.png", inches=8.5)


def _whitened(folder: Path) -> list[np.ndarray]:
    """The folder's images that have something to learn from."""
    try:
        images = jc.images.load_folder(folder, max_side=_MAX_SIDE, max_images=_MAX_IMAGES)
    except ValueError as error:
        raise CommandError(str(error)) from error
    large = [image for image in images if _positions(image)]
    usable = [white for white in map(jc.images.whiten, large) if white.any()]
    if large and not usable:
        raise CommandError(f"The images in '{folder}' are flat or tiny. Give some with detail.")
    if sum(map(_positions, usable)) < _FEWEST_PATCHES:
        raise CommandError(
            f"The images in '{folder}' are too small to learn from. Give one of 64x64 or more."
        )
    if len(usable) < len(images):
        print(f"Skipped {len(images) - len(usable)} image(s) that are flat or too small")
    return usable


def _positions(image: np.ndarray) -> int:
    """How many different patches an image offers."""
    height, width = (max(side - 2 * _BORDER - _SIDE + 1, 0) for side in image.shape)
    return height * width
