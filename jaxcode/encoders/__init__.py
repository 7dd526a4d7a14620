"""Batched solvers for codes, and their gradients."""

from jaxcode.encoders.interface import encode, solve
from jaxcode.encoders.problem import Solution

__all__ = ["Solution", "encode", "solve"]
