"""The progress bar of an eager fit."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 2.0


@contextlib.contextmanager
def progress_bar(wanted: bool | None) -> Iterator[Callable[[int, float], None]]:
    """A function that shows the step and the loss. With None, only long, watched fits show."""
    # A notebook's stderr is no terminal, but it redraws a line as one does.
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    shown = watched if wanted is None else wanted
    if not shown:
        yield lambda step, loss: None
        return
    from tqdm import tqdm

    delay = 0 if wanted else _QUIET_SECONDS
    with tqdm(desc="fit", unit=" steps", delay=delay) as bar:

        def show(step: int, loss: float) -> None:
            bar.set_postfix_str(f"loss {loss:.5g}", refresh=False)
            bar.update(step - bar.n)

        yield show
