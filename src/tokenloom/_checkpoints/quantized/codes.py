"""Moves packed codes from the order in which tools store them to a row for each output. No value changes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]
Bytes = NDArray[np.uint8]

AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # the nibble of a word that holds each of its eight outputs
_STRIP_BYTES = 1 << 17  # worked on at once, so that a few temporaries stay in the second-level cache
_COLUMNS = 64  # transposed at once


def transposed(words: Words, targets: NDArray[Any] | None = None) -> Words:
    """Each column becomes the row that `targets` names, or else that of its own number."""
    result = np.empty(words.shape[::-1], np.uint32)
    # Rows a power of two apart would evict each other, so they go through a padded copy: three times as fast.
    staged = np.empty((len(words), _COLUMNS + 16), np.uint32)
    for first in range(0, len(result), _COLUMNS):
        chosen = slice(first, first + _COLUMNS)
        columns = staged[:, : len(result[chosen])]
        columns[:] = words[:, chosen]
        result[chosen if targets is None else targets[chosen]] = columns.T
    return result


def codes_at(words: Words, bits: int, places: NDArray[Any]) -> Words:
    """Each column of `words` is a run of codes, lowest bits first. The result has a row for each place."""
    codes: Words = words[places * bits // 32]
    codes >>= (places * bits % 32).astype(np.uint32)[:, None]
    codes &= (1 << bits) - 1
    return codes


def repacked(words: Words, bits: int, places: NDArray[Any], new_bits: int) -> Words:
    """Each column's codes at `places`, in that order and `new_bits` wide."""
    per_word = 32 // new_bits
    result = np.zeros((-(-len(places) // per_word), words.shape[1]), np.uint32)
    for strip in _strips(result):
        for slot in range(per_word):
            codes = codes_at(words, bits, places[slot::per_word][strip])
            codes <<= slot * new_bits
            result[strip][: len(codes)] |= codes
    return result


def awq_rows(words: Words) -> Bytes:
    """From a row for each input, with eight outputs to a word, to rows of neighbouring nibbles."""
    (width, count), squares = words.shape, np.zeros((-(-len(words) // 8), 8, words.shape[1]), np.uint32)
    squares.reshape(-1, count)[:width] = words
    for strip in _strips(squares):  # three rounds of swaps transpose each square of 8 by 8 nibbles
        for distance, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
            pairs = squares[strip].reshape(-1, 2, distance * count)
            _swap(pairs[:, 0], pairs[:, 1], 4 * distance, mask)
    outputs = np.add.outer(np.argsort(AWQ_PLACES), 8 * np.arange(count)).ravel()
    return transposed(squares.reshape(len(squares), -1), outputs).view(np.uint8)[:, : -(-width // 2)]


def mxfp4_rows(pairs: Bytes, exponents: Bytes) -> Bytes:
    """From neighbours in a byte to GGUF's blocks: the exponent, then weights j and j + 16 in byte j."""
    halves = pairs.view("<u8").reshape(-1, 2)
    blocks = np.empty(len(halves), [("exponent", "u1"), ("codes", "V16")])
    blocks["exponent"] = exponents.ravel()
    for strip in _strips(halves):
        even, odd = halves[strip].T.copy()
        _swap(even, odd, 4, 0x0F0F0F0F0F0F0F0F)
        blocks["codes"][strip] = (odd.view(np.uint8).astype("<u2") << 8 | even.view(np.uint8)).view("V16")
    return blocks.view(np.uint8).reshape(len(exponents), -1)


def _swap(first: NDArray[Any], second: NDArray[Any], shift: int, mask: int) -> None:
    """In place: the masked bits of `second` with those that lie `shift` higher in `first`."""
    differences = first >> shift
    differences ^= second
    differences &= mask
    second ^= differences
    differences <<= shift
    first ^= differences


def _strips(rows: NDArray[Any]) -> Iterator[slice]:
    step = max(1, _STRIP_BYTES // rows[0].nbytes)
    return (slice(first, first + step) for first in range(0, len(rows), step))
