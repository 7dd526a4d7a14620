"""Archives of arrays: written whole or not at all, and read without pickle."""

import os
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

UNREADABLE = (
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)
"""What NumPy and zipfile raise, depending on which bytes are wrong."""


def write(path: str | os.PathLike[str], arrays: Mapping[str, Any]) -> None:
    """Write an npz archive to exactly `path`. A failure leaves any earlier file as it was."""
    path = Path(path).resolve()
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(file: Any) -> dict[str, np.ndarray]:
    """The arrays in an open npz archive."""
    with np.load(file, allow_pickle=False) as archive:
        return dict(archive)
