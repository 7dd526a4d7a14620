"""Sums of rows by segment that repeat exactly on an accelerator.

A GPU's scatter adds in any order, so a fit that used it would differ from run to run.
"""

from itertools import accumulate

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcode.core import platforms
from jaxcode.core.trees import take

_RADIX = 8


def sum_by_label(
    values: Float[Array, "n k"], labels: Int[Array, " n"], label_count: int
) -> Float[Array, "labels k"]:
    """The sum of the rows of `values` that have each label."""
    if not platforms.is_accelerated():
        return jax.ops.segment_sum(values, labels, label_count)
    labels, order = jax.lax.sort_key_val(labels, jnp.arange(len(labels), dtype=jnp.int32))
    return sum_sorted_by_label(values[order], labels, label_count)


def sum_sorted_by_label(
    values: Float[Array, "n k"], labels: Int[Array, " n"], label_count: int
) -> Float[Array, "labels k"]:
    """The same sums for ascending `labels`, from a tree of block sums.

    At each level a segment adds the rows at its two ends, and leaves whole blocks to the next.
    """
    levels = [values]
    while block_count := len(levels[-1]) // _RADIX:
        blocks = levels[-1][: block_count * _RADIX].reshape(block_count, _RADIX, -1)
        levels.append(blocks.sum(axis=1))
    tree = jnp.vstack(levels)

    def add_level(carry: tuple[Array, Array, Array], level_offset: Array) -> tuple[tuple, None]:
        total, start, stop = carry
        block_start = -(-start // _RADIX)
        block_stop = stop // _RADIX
        # Written out, the terms fuse. As a reduction, they would all be stored first.
        for position in range(_RADIX - 1):
            head = start + position
            tail = _RADIX * block_stop + position
            in_head = head < jnp.minimum(stop, _RADIX * block_start)
            in_tail = (tail >= _RADIX * block_start) & (tail < stop)
            for index, is_included in ((head, in_head), (tail, in_tail)):
                total += jnp.where(is_included[:, None], take(tree, level_offset + index), 0)
        return (total, block_start, block_stop), None

    boundaries = jnp.arange(label_count + 1, dtype=labels.dtype)
    offsets = jnp.searchsorted(labels, boundaries, method="scan_unrolled")
    level_offsets = jnp.array([0, *accumulate(map(len, levels[:-1]))], offsets.dtype)
    zeros = jnp.zeros((label_count, values.shape[1]), values.dtype)
    return jax.lax.scan(add_level, (zeros, offsets[:-1], offsets[1:]), level_offsets)[0][0]
