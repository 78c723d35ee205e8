"""The data that a command's script has loaded before its job starts, such as a list of words from a file.

Unlike values.py, this must agree between nodes, places and versions of Python. So it takes only what looks like a
file's contents: collections, patterns and texts of several lines. A lone number or name may be the time or the host.
"""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from lmprep_common.identity.installed import is_library

_MOST_DEPTH = 6  # It also ends a cycle.


def data_in(variables: Mapping[str, Any]) -> dict[str, str]:
    """Returns a digest of each variable that holds data, by its name."""
    return {name: f"{digest:016x}" for name, digest in _Digester().of_variables(variables, depth=0).items()}


class _Digester:
    """Gives None for what is no data. The order of mere words does not count: it may be a set's, which is random."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], int | None] = {}  # By id and depth, as many objects may share one value.

    def of_variables(self, variables: Mapping[str, Any], depth: int) -> dict[str, int]:
        digests = {}
        for name, value in variables.items():
            is_lone = isinstance(value, int | float | None) or (isinstance(value, str) and "\n" not in value)
            if not name.startswith("__") and not is_lone:
                digest = self._of_value(value, depth)
                if digest is not None:
                    digests[name] = digest
        return digests

    def _of_value(self, value: Any, depth: int) -> int | None:
        if isinstance(value, str):
            is_place = value.startswith("/") and os.path.exists(value)
            return None if is_place else _hash(sorted(value.split("\n")))
        if isinstance(value, int | float | bytes | None):
            return _hash(value)
        if isinstance(value, re.Pattern):
            return _hash([value.flags, sorted(re.split(r"\(\?:|[|()]", value.pattern))])
        if depth == _MOST_DEPTH or _is_command_line(value):
            return None
        if (id(value), depth) not in self._known:
            self._known[id(value), depth] = self._of_container(value, depth + 1)
        return self._known[id(value), depth]

    def _of_container(self, value: Any, depth: int) -> int | None:
        if isinstance(value, np.ndarray):
            is_mapped = isinstance(value, np.memmap) or isinstance(value.base, np.memmap)
            return None if is_mapped or value.dtype.hasobject else xxh3_64_intdigest(value.tobytes())
        if isinstance(value, dict):
            pairs = ([self._of_value(key, depth), self._of_value(item, depth)] for key, item in value.items())
            return _hash(sum(map(_hash, pairs)))
        if isinstance(value, list | tuple) and all(isinstance(row, list) for row in value):
            return _hash([[self._of_value(cell, depth) for cell in row] for row in value])  # It is a table.
        if isinstance(value, list | tuple | set | frozenset):
            digests = (self._of_value(item, depth) for item in value)
            is_words = isinstance(value, list) and all(isinstance(item, str) for item in value)
            is_ordered = isinstance(value, list | tuple) and not is_words
            return _hash(list(digests) if is_ordered else sum(filter(None, digests)))
        owner = value if isinstance(value, type) else type(value)
        if is_library(owner.__module__):
            return None
        attributes = self.of_variables(getattr(value, "__dict__", {}), depth)
        return _hash(sum(attributes.values())) if attributes else None


def _is_command_line(value: Any) -> bool:
    """Its words count as keys, and some of those, such as `workers`, may differ. It may be empty."""
    is_words = type(value) is list and all(type(word) is str for word in value)
    return is_words and (not value or value in (sys.argv, sys.argv[1:]))


def _hash(value: Any) -> int:
    return xxh3_64_intdigest(ascii(value).encode())
