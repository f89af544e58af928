"""Runs `LookupNgrams`. It waits for the disk and computes next to nothing, so it is left to numpy."""

from collections.abc import Callable

import numpy as np

from tokenloom._graph.ops import LookupNgrams
from tokenloom._graph.weights import Floats


def ngram_lookup(op: LookupNgrams) -> Callable[[Floats, Floats], None]:
    """The result takes the op's input and fills its output. It keeps no op alive."""
    read, boundary = op.table.open(), op.boundary
    multipliers, sizes, offsets = (
        np.array(each, np.int64) for each in (op.multipliers, op.sizes, op.offsets)
    )
    heads_for_each_length = len(sizes) // (len(multipliers) - 1)

    def look_up(recent: Floats, output: Floats) -> None:
        with np.errstate(invalid="ignore"):  # whatever a damaged state holds, the rows are in the table
            ids = recent.astype(np.int64)
        ids[:, 1:] *= np.logical_and.accumulate(ids[:, 1:] != 0, axis=1)
        hashes = np.bitwise_xor.accumulate((ids + boundary) * multipliers, axis=1)[:, 1:]
        rows = np.repeat(hashes, heads_for_each_length, axis=1) % sizes + offsets
        output[:] = read(rows.ravel()).reshape(output.shape)

    return look_up
