"""Finding, downloading and verifying the files that registry.txt lists."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxcode.images.files import natural_order

_REGISTRY = Path(__file__).with_name("registry.txt")
_TIMEOUT = (3, 30)  # seconds to connect, and between bytes


class DownloadError(OSError):
    """A data file is not in the cache and could not be put there."""


class _File(NamedTuple):
    path: Path
    sha256: str
    url: str


def cache_folder() -> Path:
    """Where data files are kept: $JAXCODE_DATA if set, or else the user's cache folder."""
    import pooch

    return Path(os.environ.get("JAXCODE_DATA") or pooch.os_cache("jaxcode")).expanduser().absolute()


def is_cached(name: str) -> bool:
    """Whether the data set `name`, such as "natural", would load without a download."""
    return all(_intact(file) for file in _files(name))


def fetch(name: str) -> list[Path]:
    """The verified files of a data set, in natural order. Writes only if one is not intact."""
    files = _files(name)
    wanted = [file for file in files if not _intact(file)]
    for i, file in enumerate(wanted):
        try:
            _download(file)
        except (OSError, ValueError) as error:  # pooch reports a wrong checksum as ValueError
            raise DownloadError(_explain(file, error, len(wanted) - i - 1)) from error
    return [file.path for file in files]


def _files(name: str) -> list[_File]:
    entries = [line.split() for line in _REGISTRY.read_text(encoding="utf-8").splitlines()]
    folder = cache_folder()
    files = [_File(folder / p, sha, url) for p, sha, url in entries if p.startswith(f"{name}/")]
    if not files:
        names = ", ".join(sorted({path.split("/")[0] for path, _, _ in entries}))
        raise ValueError(f"name must be one of {names}; got {name!r}.")
    return sorted(files, key=lambda file: natural_order(file.path))


def _intact(file: _File) -> bool:
    import pooch

    return file.path.is_file() and pooch.file_hash(str(file.path)) == file.sha256


def _download(file: _File) -> None:
    import pooch

    downloader: Any = pooch.HTTPDownloader(timeout=_TIMEOUT)
    pooch.retrieve(file.url, file.sha256, file.path.name, file.path.parent, downloader=downloader)


def _explain(file: _File, error: Exception, others: int) -> str:
    state = "fails its checksum" if file.path.exists() else "is not in the cache"
    more = f"\n{others} more file(s) are needed; {_REGISTRY} lists them." if others else ""
    return (
        f"{file.path.name} {state}, and could not be downloaded. Fetch\n    {file.url}\n"
        f"and save it as\n    {file.path}\n"
        f"or set JAXCODE_DATA to a folder that has the data, or that can be written to.{more}\n"
        f"Cause: {error}"
    )
