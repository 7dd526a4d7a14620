"""A matrix that is never dense as a whole. Compiled code asks it for a few rows at a time."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
from jaxtyping import Array, Float, Int


class LazyRows(eqx.Module):
    """Stands in for `X`. Its values were checked when it was made."""

    shape: tuple[int, int] = eqx.field(static=True)
    dtype: Any = eqx.field(static=True)
    origin: Float[Array, "1 d"] | None
    """What is still to be subtracted from each row."""

    ndim: ClassVar[int] = 2

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def read_width(self) -> int:
        """How many numbers a row takes in memory while it is read."""
        return self.shape[1]

    def __sub__(self, row: Float[Array, "1 d"]) -> Self:
        return dataclasses.replace(self, origin=row if self.origin is None else self.origin + row)

    @abc.abstractmethod
    def take(self, index: Int[Array, " m"]) -> Float[Array, "m d"]:
        """The rows at `index`, which must be in range."""

    @abc.abstractmethod
    def stretch(self, start: Int[Array, ""] | int, size: int) -> Float[Array, "size d"]:
        """The `size` rows from `start` on."""


def is_lazy(value: Any) -> bool:
    """Whether `value` stands in for a matrix. As `is_leaf`, it keeps one whole in a tree."""
    return isinstance(value, LazyRows)
