"""Why a fit stopped."""

import enum


class ConvergenceWarning(UserWarning):
    """An eager `fit` or `encode` stopped before it converged."""


class Status(enum.IntEnum):
    """Why a fit stopped. It equals its name, and the integer that a traced fit reports."""

    optimal = 0
    """An optimality measure fell below the tolerance."""
    plateau = 1
    """A stochastic learner finished its schedule, and the loss on fixed rows stopped falling."""
    max_steps = 2
    """The steps ran out first."""
    non_finite = 3
    """NaN or infinity appeared; the model is the last good one."""
    interrupted = 4
    """Ctrl-C or a callback stopped the fit."""

    def __eq__(self, other: object) -> bool:
        return self.name == other if isinstance(other, str) else int.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return self.name != other if isinstance(other, str) else int.__ne__(self, other)

    __hash__ = int.__hash__

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)
