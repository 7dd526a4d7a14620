"""Reading image files into arrays in [0, 1]."""

import os
import re
import warnings
from pathlib import Path

import numpy as np
from jaxtyping import Float32
from PIL import ExifTags, Image, ImageOps

from jaxcode.core.arguments import count

_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".pgm", ".ppm", ".pbm", ".pnm", ".bmp", ".gif"),
)
# Photographs that Pillow cannot read, which should not go missing in silence.
_UNREADABLE = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw")
# Folders that operating systems and file servers fill with thumbnails and deleted files.
_SYSTEM_FOLDERS = ("__macosx", "@eadir", "$recycle.bin", "system volume information")
_LUMA = (0.299, 0.587, 0.114)
# Each of Pillow's decoders reports damage in its own way.
_DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    RuntimeError,
    Image.DecompressionBombError,
)


def load(
    path: str | os.PathLike[str], *, colour: bool = False, max_side: int | None = None
) -> Float32[np.ndarray, "height width *rgb"]:
    """Read an image as float32 in [0, 1]: (h, w), or (h, w, 3) with `colour`.

    The image is turned upright by its EXIF tag, and transparent parts are laid over white.
    One whose longer side exceeds `max_side` is shrunk to it, keeping its proportions.
    """
    if max_side is not None:
        max_side = count(max_side, "max_side")
    path = Path(path).expanduser()
    if path.is_dir():
        raise ValueError(f"path '{path}' is a folder. Read it with images.load_folder.")
    try:
        with path.open("rb") as file, Image.open(file) as image:
            planes = _read(image, colour, max_side)
    except Image.UnidentifiedImageError as error:
        raise ValueError(
            f"Cannot read image '{path}': it is empty, damaged, or in a format that Pillow does "
            "not know. Remove it, or save it again as PNG."
        ) from error
    except _DECODING_ERRORS as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise ValueError(
            f"Cannot read image '{path}': {cause}. Check the path, or replace the file."
        ) from error
    pixels = np.stack(planes * (3 // len(planes)), axis=-1) if colour else planes[0]
    return np.clip(pixels, 0, 1)  # resampling overshoots at edges


def load_folder(
    folder: str | os.PathLike[str],
    *,
    colour: bool = False,
    max_side: int | None = None,
    max_images: int | None = None,
) -> list[Float32[np.ndarray, "_height _width *rgb"]]:
    """`load` every image in a folder and its subfolders, in natural order (2 before 10).

    Hidden files and folders, and files without an image ending, are passed over. Of more than
    `max_images`, that many are read, evenly spaced.
    """
    folder = Path(folder).expanduser()
    if folder.is_file():
        raise ValueError(f"folder '{folder}' is a file. Read one image with images.load.")
    if not folder.is_dir():
        raise ValueError(f"folder '{folder}' does not exist. Check the path.")
    files = sorted(_visible_files(folder), key=natural_order)
    paths = [path for path in files if path.suffix.lower() in _ENDINGS]
    unreadable = [path for path in files if path.suffix.lower() in _UNREADABLE]
    if not paths:
        example = f" ('{(unreadable or files)[0].name}' is not a supported kind)" if files else ""
        raise ValueError(
            f"folder '{folder}' holds no images{example}. "
            f"Give a folder with files that end in {', '.join(_ENDINGS)}."
        )
    if unreadable:
        warnings.warn(
            f"Skipped {len(unreadable)} photograph(s) in a format that Pillow does not read, "
            f"such as '{unreadable[0]}'. Export them as JPEG or PNG to use them.",
            stacklevel=2,
        )
    if max_images is not None and len(paths) > count(max_images, "max_images"):
        paths = [paths[i * len(paths) // max_images] for i in range(max_images)]
    return [load(path, colour=colour, max_side=max_side) for path in paths]


def natural_order(path: Path) -> tuple[list[list[str | int]], str]:
    """A sort key that ignores case and compares runs of digits as numbers."""
    parts = [re.split(r"(\d+)", part.casefold()) for part in path.parts]
    return [[int(s) if i % 2 else s for i, s in enumerate(part)] for part in parts], str(path)


def _visible_files(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise ValueError(
            f"Cannot list folder '{error.filename}': {error.strerror}. Check its permissions."
        ) from error

    paths = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [f for f in folders if f[0] != "." and f.lower() not in _SYSTEM_FOLDERS]
        paths += [Path(parent, name) for name in names if name[0] != "."]
    return paths


def _read(image: Image.Image, colour: bool, max_side: int | None) -> list[np.ndarray]:
    """The image's planes: one, or three where both the file and the caller have colour."""
    short, long = sorted(image.size)
    scale = min(1, (max_side or long) / long)
    # JPEG can decode at a fraction of its size; twice the target leaves room to filter.
    image.draft(None, (int(2 * scale * image.width) + 1, int(2 * scale * image.height) + 1))
    ImageOps.exif_transpose(image, in_place=True)

    # Pillow's own conversions clip these modes to 8 bits.
    planes = [_deep_grey(image)] if image.mode[0] in "IF" else _eight_bit(image)
    if len(planes) == 3 and not colour:
        planes = [np.asarray(sum(w * plane for w, plane in zip(_LUMA, planes, strict=True)))]
    if scale == 1:
        return planes
    short, long = max(1, round(short * scale)), round(long * scale)
    size = (long, short) if image.width >= image.height else (short, long)
    return [np.asarray(Image.fromarray(p).resize(size, Image.Resampling.LANCZOS)) for p in planes]


def _eight_bit(image: Image.Image) -> list[np.ndarray]:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    transparent = image.has_transparency_data
    bands = image.convert(mode + "A" if transparent else mode).split()
    planes = [np.asarray(band, np.float32) / 255 for band in bands]
    if not transparent:
        return planes
    alpha = planes.pop()
    return [alpha * plane + (1 - alpha) for plane in planes]


def _deep_grey(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        # Pillow stretches any PGM to 16 bits, but leaves a 12-bit TIFF as it is.
        grey = values / (2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1)
    else:
        if image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1:
            values = values.view(np.uint32)  # Pillow has no unsigned 32-bit mode
        grey = _to_unit_range(values.astype(np.float64))
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # white is zero
        grey = 1 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 1
    return grey.astype(np.float32)


def _to_unit_range(values: np.ndarray) -> np.ndarray:
    """Scale samples whose format states no white level, without clipping any."""
    if not np.isfinite(values).all():
        place = np.argwhere(~np.isfinite(values))[0].tolist()
        raise ValueError(f"pixel {place} is NaN or infinite")
    low, high = min(values.min(), 0), values.max()
    # The factor keeps an overshoot, as from sharpening, on the scale that it came from.
    white = next((level for level in (1, 255, 65535) if high <= 2 * level), high)
    return (values - low) / (max(white, high) - low)
