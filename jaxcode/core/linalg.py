"""Linear algebra on rows. Every matrix product in the library goes through here."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcode.core import devices, platforms
from jaxcode.core.sparse import Sparse

# Passed to each product, because a scoped default does not reach custom derivative rules.
_PRECISION = jax.lax.Precision.HIGHEST


def matmul(a: Any, b: Any) -> Array:
    """`a @ b` in full precision on every device, in the type of `a`.

    A `b` that went through `coarse` makes the product coarse too. Either may be `Sparse`.
    """
    if isinstance(a, Sparse):
        return a.times(b)
    if isinstance(b, Sparse):
        return b.combined(a)
    return jnp.matmul(a.astype(b.dtype), b, precision=_PRECISION, preferred_element_type=a.dtype)


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum` in full precision on every device."""
    return jnp.einsum(subscripts, *operands, precision=_PRECISION)


def mix(a: Float[Array, "i j"], stack: Float[Array, "j k n"]) -> Float[Array, "i k n"]:
    """One matrix times each of a stack, in a form whose gradient needs no transposed copy."""
    if devices.n_holding(stack.shape[-1]) > 1:  # flattening would gather the rows
        return einsum("ij,jkn->ikn", a, stack)
    return matmul(a, stack.reshape(len(stack), -1)).reshape(len(a), *stack.shape[1:])


def coarse(matrix: Array) -> Array:
    """A large float32 matrix in bfloat16, whose products run twice as fast.

    Only for multiplying *steps*: the error then shrinks with the step, and a check in full
    precision removes it.
    """
    return matrix.astype(jnp.bfloat16) if _suits_bfloat16(matrix) else matrix


def multiply_split(a: Float[Array, "n d"], b: Float[Array, "d k"]) -> Float[Array, "n k"]:
    """`a @ b` to 16 bits, as one bfloat16 product of each factor's leading and trailing bits.

    An accelerator's matrix units take bfloat16, and cannot run a full float32 product.
    """
    if not _suits_bfloat16(b):
        return matmul(a, b)
    a_leading, b_leading = (jax.lax.reduce_precision(factor, 8, 7) for factor in (a, b))
    left = jnp.hstack([a - a_leading, a_leading, a_leading])
    right = jnp.vstack([b_leading, b - b_leading, b_leading])
    return matmul(left, right.astype(jnp.bfloat16))


def _suits_bfloat16(matrix: Array) -> bool:
    return matrix.dtype == jnp.float32 and min(matrix.shape) >= 64


def epsilon(x: Array) -> float:
    """The relative rounding error of the type of `x`."""
    return float(jnp.finfo(x.dtype).eps)


def row_sum(a: Float[Array, "*n d"]) -> Float[Array, "*n 1"]:
    """The sum of each row, as a column, for entries that took several operations to find.

    Fused with those, a plain sum can take twenty times as long on a CPU, and hoard memory.
    """
    return jax.lax.optimization_barrier(a).sum(axis=-1, keepdims=True)


def first_largest(scores: Float[Array, "n k"], axis: int = 1) -> Int[Array, " m"]:
    """`argmax`; on a CPU as two plain reductions, which it vectorises."""
    # A GPU may work the scores out twice, rounded differently, and then none equals the largest.
    if platforms.is_accelerated():
        return jnp.argmax(scores, axis).astype(jnp.int32)
    k = scores.shape[axis]
    places = jnp.expand_dims(jnp.arange(k, dtype=jnp.float32), 1 - axis)
    is_largest = scores == scores.max(axis, keepdims=True)
    return jnp.where(is_largest, places, k - 1).min(axis).astype(jnp.int32)


def row_dot(a: Float[Array, "*n d"], b: Float[Array, "*n d"]) -> Float[Array, "*n 1"]:
    """The inner product of each pair of rows, as a column."""
    return jnp.sum(a * b, axis=-1, keepdims=True)


def row_norm(a: Float[Array, "*n d"]) -> Float[Array, "*n 1"]:
    """The length of each row, as a column, with a zero gradient at zero."""
    squared = row_dot(a, a)
    return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))


def divide(a: Array | float, b: Array, otherwise: Array | float = 0) -> Array:
    """`a / b`, and `otherwise` where `b` is zero, with finite gradients."""
    return jnp.where(b == 0, otherwise, a / jnp.where(b == 0, 1, b))


def unit_rows(a: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
    """Each row at unit length; zero rows stay zero."""
    return divide(a, row_norm(a))


def likeness(a: Float[Array, "n d"]) -> Float[Array, ""]:
    """The squared cosine between a row and its nearest neighbour, on average."""
    n, units = len(a), unit_rows(a)
    sample = slice(None, None, -(-n // 64))
    others = jnp.arange(n)[sample, None] != jnp.arange(n)[None]
    return jnp.where(others, matmul(units[sample], units.T) ** 2, 0).max(axis=1).mean()


def orthonormal_rows(a: Float[Array, "m d"]) -> Float[Array, "m d"]:
    """A basis for the rows, in their order: by products if they are nearly orthogonal already."""
    units = unit_rows(a)
    root = jnp.linalg.cholesky(matmul(units, units.T))
    inverse = jax.scipy.linalg.solve_triangular(root, jnp.eye(len(a), dtype=a.dtype), lower=True)
    is_safe = jnp.sum(inverse**2) < 4 * len(a)
    return jax.lax.cond(is_safe, lambda: matmul(inverse, units), lambda: jnp.linalg.qr(a.T)[0].T)


def row_grams(atoms: Float[Array, "k d"], weights: Float[Array, "n d"]) -> Float[Array, "k k n"]:
    """Each row's Gram matrix, under its own weights on the features."""
    k, d = atoms.shape
    if len(weights) < k:  # the smaller temporary
        weighted = (atoms[:, None] * weights[None]).reshape(-1, d)
        return matmul(weighted, atoms.T).reshape(k, -1, k).swapaxes(1, 2)
    return matmul((atoms[:, None] * atoms[None]).reshape(-1, d), weights.T).reshape(k, k, -1)


def invert_stack(
    matrices: Float[Array, "k k n"], least: Array | float = 0.0
) -> tuple[Float[Array, "k k n"], Float[Array, " n"]]:
    """The inverses and log determinants of positive definite matrices, stacked on the last axis.

    Gauss-Jordan sweeps work on all at once, where LAPACK would be called for each. `least` is a
    bound on the eigenvalues, which keeps rounding from turning a pivot negative.
    """
    k = len(matrices)

    def eliminate(pair: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], None]:
        a, log_det = pair
        here = (jnp.arange(k, dtype=jnp.int32) == j)[:, None]
        pivot = jnp.maximum(a[j, j], least)
        line = jnp.where(here, -1, a[j])
        kept = jnp.where(here[:, None] | here[None], 0, a)
        return (kept - line[:, None] * (line / pivot[None])[None], log_det + jnp.log(pivot)), None

    first = matrices, jnp.zeros_like(matrices[0, 0])
    (negated, log_det), _ = jax.lax.scan(eliminate, first, jnp.arange(k, dtype=jnp.int32))
    return -negated, log_det


def cholesky_stack(matrices: Float[Array, "k k n"]) -> Float[Array, "k k n"]:
    """The lower triangular roots of matrices stacked on the last axis; NaN where there is none."""
    rows = jnp.arange(len(matrices), dtype=jnp.int32)

    def peel(rest: Array, j: Array) -> tuple[Array, Array]:
        column = jnp.where(rows[:, None] >= j, rest[j], 0) * jax.lax.rsqrt(rest[j, j])[None]
        return rest - column[:, None] * column[None], column

    return jax.lax.scan(peel, matrices, rows)[1].swapaxes(0, 1)


def stack_product(a: Float[Array, "i j n"], b: Float[Array, "j k n"]) -> Float[Array, "i k n"]:
    """The products of small matrices stacked on the last axis."""
    if len(b) > 16:
        return einsum("ijn,jkn->ikn", a, b)
    # Written out, these fuse into one loop along the stack.
    return functools.reduce(jnp.add, (a[:, j, None] * b[None, j] for j in range(len(b))))


def upright_signs(a: Float[Array, "n d"]) -> Float[Array, "n 1"]:
    """The sign that makes each row's largest entry positive."""
    flipped = a.max(axis=1, keepdims=True) < -a.min(axis=1, keepdims=True)
    return jnp.where(flipped, -1, 1).astype(a.dtype)


def upright(a: Float[Array, "n d"]) -> Float[Array, "n d"]:
    """Each row with the sign that makes its largest entry positive."""
    return upright_signs(a) * a


def shifted_inverse(gram: Float[Array, "k k"], shift: Array | float) -> Float[Array, "k k"]:
    """`inv(gram + shift·I)` for a positive semidefinite `gram`, by Newton-Schulz iteration.

    LAPACK would be as quick, but its idle threads then spin and halve the speed of what follows.
    """
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    matrix = gram + shift * identity
    largest = shift + jnp.sqrt(jnp.sum(gram**2))
    # Each round squares the error, which starts at 1 − 2·shift / largest.
    rounds = jnp.nan_to_num(jnp.log2(largest / shift), posinf=0).astype(int) + 4
    return jax.lax.fori_loop(
        0,
        rounds,
        lambda _, guess: matmul(guess, 2 * identity - matmul(matrix, guess)),
        2 / (shift + largest) * identity,
    )
