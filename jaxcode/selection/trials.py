"""Many eager fits: shared among the cores, with one warning for all."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxcode.core import streams
from jaxcode.core.fitting import fit
from jaxcode.core.loop import Fit
from jaxcode.core.status import ConvergenceWarning, Status
from jaxcode.core.trees import is_eager

_OPTIONS = "restarts", "max_steps", "tol", "batch_size"


def check_call(name: str, arrays: Any, options: dict[str, Any]) -> None:
    """Refuse a trace, and options of `fit` that make no sense for many fits."""
    if not is_eager(arrays):
        raise ValueError(f"{name} is eager only; call it outside jit and vmap.")
    for option in options:
        if option not in _OPTIONS:
            raise ValueError(f"{name} takes no {option}; it passes on {', '.join(_OPTIONS)}.")


def run[T](
    calls: Sequence[dict[str, Any]], keep: Callable[[Fit, dict[str, Any]], T], inputs: Any
) -> list[T]:
    """What `keep` makes of each call of `fit`. Only one fit a core is alive at a time."""

    def one(call: dict[str, Any]) -> tuple[T, bool]:
        call = {
            name: value() if name in ("mask", "weights") else value for name, value in call.items()
        }
        result = fit(**call, progress=False)
        if result.status == Status.interrupted:
            raise KeyboardInterrupt
        return keep(result, call), result.converged

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        results = [one(calls[0])]  # alone, so that its program is compiled only once
        n_cores = streams.n_cores(inputs)
        pool = ThreadPoolExecutor(n_cores)
        try:
            results += (pool.map if n_cores > 1 else map)(one, calls[1:])
        finally:
            pool.shutdown(cancel_futures=True)
    if n_short := sum(not converged for _, converged in results):
        message = f"{n_short} of {len(results)} fits stopped before converging; raise max_steps."
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return [kept for kept, _ in results]
