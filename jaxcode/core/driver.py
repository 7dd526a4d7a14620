"""Drives the compiled loop from the host, where it can show progress, stop and be resumed."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxcode.core import devices, loop, platforms, streams
from jaxcode.core.checkpoint import Checkpoint
from jaxcode.core.loop import Fit, Job, Run
from jaxcode.core.progress import progress_bar
from jaxcode.core.status import Status
from jaxcode.core.stored import Stored
from jaxcode.core.trees import is_hidden

# The host regains control about this often, to show progress and to take Ctrl-C.
_CHUNK_SECONDS = 0.2
_CHUNK_STEPS = 4096


class EagerFit:
    """Runs the loop in chunks of whole rounds, whose lengths therefore never change the model."""

    def __init__(self, job: Job, checkpoint: Checkpoint | None):
        self.job, self.checkpoint = job, checkpoint
        # A round's length depends on the platform that holds the data.
        self.period = platforms.specialise(lambda _: job.learner.period, job.data)
        n_groups = max(n for n in range(1, streams.n_cores(job) + 1) if job.restarts % n == 0)
        numbers = np.split(np.arange(job.restarts), n_groups)
        inputs = job.method, job.learner, job.data, job.init, job.key
        start = partial(loop.start, *inputs, is_checked=not is_hidden(job.data))
        saved = None
        if checkpoint is not None:
            saved = checkpoint.restore(jax.eval_shape(lambda: start(numbers[0], _CHUNK_STEPS)))
        if saved is None:
            groups = self._run(lambda part: start(part, _CHUNK_STEPS), numbers)
            history = _gather(groups, "history")[:, :0]
        else:
            runs, history = saved
            groups = [jax.tree.map(lambda a, part=part: a[part], runs) for part in numbers]
        # One attribute, so that Ctrl-C cannot come between the runs and their history.
        self.so_far: tuple[list[Run], tuple[np.ndarray, ...]] = groups, (history,)

    def drive(self, progress: bool | None, callback: Callable[[Fit], Any] | None) -> Fit:
        """Run to the end, or until Ctrl-C or the callback stops the fit."""
        period, rounds = self.period, 1
        try:
            with progress_bar(progress) as show:
                while self._is_going():
                    began = time.perf_counter()
                    self._advance(rounds * period)
                    pace = _CHUNK_SECONDS / (time.perf_counter() - began)
                    self._save(last=not self._is_going())
                    groups = self.so_far[0]
                    show(int(_gather(groups, "n_steps").max()), _gather(groups, "loss").min())
                    if callback is None:
                        # Processes must agree on each chunk, so they cannot go by their clocks.
                        pace = min(2, 16 / rounds) if devices.is_remote(self.job.data.X) else pace
                        rounds = max(1, min(int(rounds * min(pace, 32)), _CHUNK_STEPS // period))
                    elif callback(self._result(Status.max_steps)):
                        raise KeyboardInterrupt
        except KeyboardInterrupt:
            self._save(last=True)
            return self._result(Status.interrupted)
        return self._result(Status.max_steps)

    @property
    def _step(self) -> int:
        return sum(chunk.shape[1] for chunk in self.so_far[1])

    def _is_going(self) -> bool:
        return self._step < self.job.max_steps and loop.RUNNING in _gather(self.so_far[0], "status")

    def _advance(self, n_steps: int) -> None:
        job, step = self.job, self._step
        # A checkpoint from another platform may end inside one of this platform's rounds.
        until = min(step - step % self.period + n_steps, job.max_steps)
        advance = partial(loop.advance, job.learner, job.data, tol=job.tol, until=np.int32(until))
        groups = self._run(advance, self.so_far[0])
        losses = _gather(groups, "history")[:, np.arange(step, until) % _CHUNK_STEPS]
        self.so_far = groups, (*self.so_far[1], losses)

    def _run(self, function: Callable[[Any], Run], parts: list[Any]) -> list[Run]:
        reads = isinstance(self.job.data.X, Stored)
        with _interrupt_afterwards() if reads else contextlib.nullcontext():
            return streams.in_parallel(function, parts)

    def _save(self, last: bool) -> None:
        # A round that `max_steps` cut short would lead a longer fit astray.
        if self.checkpoint is not None and self._step % self.period == 0:
            self.checkpoint.offer(*self.so_far, last=last)

    def _result(self, if_running: Status) -> Fit:
        groups, losses = self.so_far
        model, best = loop.finish(self.job.learner, groups, self.job.frame)
        best = int(best)
        status, n_steps = (int(_gather(groups, field)[best]) for field in ("status", "n_steps"))
        status = if_running if status == loop.RUNNING else Status(status)
        history = np.concatenate([chunk[best] for chunk in losses])[:n_steps]
        return Fit(model, status, status <= Status.plateau, n_steps, jax.device_put(history))


def _gather(groups: list[Run], field: str) -> np.ndarray:
    """One field of all the runs, on the host."""
    return np.concatenate([np.asarray(getattr(runs, field)) for runs in groups])


@contextlib.contextmanager
def _interrupt_afterwards() -> Iterator[None]:
    """Hold Ctrl-C back: raised while compiled code reads a file, it would become XLA's error."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if caught:
        signal.raise_signal(signal.SIGINT)
