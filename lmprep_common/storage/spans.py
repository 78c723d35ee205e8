"""Arithmetic on spans: runs of values in an array, each given by its start and its length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_SPANS_IN_CACHE = 1 << 12
_LEAST_LENGTH_TO_SLICE = 32  # on average; shorter spans are quicker to index than to slice


class Spans(NamedTuple):
    """Two arrays of int64, with an entry for each span."""

    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def between(cls, start: int, stop: int) -> "Spans":
        """The one span from `start` up to `stop`."""
        return cls(np.array([start], np.int64), np.array([stop - start], np.int64))

    @classmethod
    def concatenate(cls, parts: Sequence["Spans"]) -> "Spans":
        none = np.empty(0, np.int64)
        starts = np.concatenate([none, *(part.starts for part in parts)])
        lengths = np.concatenate([none, *(part.lengths for part in parts)])
        return cls(starts, lengths)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each span starts, if spans of these lengths are laid end to end."""
    return np.cumsum(lengths, dtype=np.int64) - lengths


def positions_within(lengths: np.ndarray) -> np.ndarray:
    """Counts from 0 within each span. For the lengths 2 and 3, that is 0, 1, 0, 1, 2."""
    return np.arange(lengths.sum(dtype=np.int64)) - np.repeat(offsets_of(lengths), lengths)


def merge_adjacent(spans: Spans) -> Spans:
    """The same values in fewer spans: none is empty, and none starts where the one before it ends."""
    starts, lengths = spans
    is_filled = lengths > 0
    starts = starts[is_filled]
    lengths = lengths[is_filled]
    has_gap = starts[1:] != (starts + lengths)[:-1]
    if has_gap.all():
        return Spans(starts, lengths)
    firsts = np.flatnonzero(np.append(True, has_gap))
    return Spans(starts[firsts], np.add.reduceat(lengths, firsts))


def map_spans(layout: Spans, wanted: Spans) -> Spans:
    """Finds `wanted` in the array that `layout` points into. `wanted` counts in `layout`'s spans laid end to end."""
    layout_starts, layout_lengths = layout
    starts, lengths = wanted
    layout_ends = np.cumsum(layout_lengths)
    layout_offsets = layout_ends - layout_lengths
    shifts = layout_starts - layout_offsets
    first_touched = np.searchsorted(layout_ends, starts, "right").clip(max=len(layout_ends) - 1)
    last_touched = np.searchsorted(layout_ends, starts + lengths)
    counts = (last_touched - first_touched + 1).clip(min=1)
    if (counts == 1).all():
        return Spans(starts + shifts[first_touched], lengths)
    # A wanted span that touches several of the layout's is cut into a part for each.
    touched = np.repeat(first_touched, counts) + positions_within(counts)
    begins = np.maximum(np.repeat(starts, counts), layout_offsets[touched])
    ends = np.minimum(np.repeat(starts + lengths, counts), layout_ends[touched])
    return Spans(begins + shifts[touched], ends - begins)


def take_spans(data: np.ndarray, spans: Spans) -> np.ndarray:
    """The values of one or more spans of `data`, end to end."""
    starts, lengths = spans
    offsets = offsets_of(lengths)
    total = int(offsets[-1] + lengths[-1])
    if total == len(data) and np.array_equal(starts, offsets):
        return data
    if total > _LEAST_LENGTH_TO_SLICE * len(starts):
        bounds = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return np.concatenate([data[start:stop] for start, stop in bounds])
    values = np.empty(total, data.dtype)
    shifts = starts - offsets
    for first in range(0, len(starts), _SPANS_IN_CACHE):
        some = slice(first, first + _SPANS_IN_CACHE)
        shift_of_each = np.repeat(shifts[some], lengths[some])
        start = offsets[first]
        stop = start + len(shift_of_each)
        values[start:stop] = data.take(shift_of_each + np.arange(start, stop))
    return values
