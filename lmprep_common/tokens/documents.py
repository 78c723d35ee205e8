"""The documents of finished tokens: from our document table, a Megatron index, or the separators."""
# REMOVE: token_set.py and finding.py replace this file.

import functools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats import npy
from lmprep_common.formats.megatron import Pair
from lmprep_common.reading.inputs import expand, patterns_of
from lmprep_common.run.identity import released_name
from lmprep_common.settings import TokenizerSettings
from lmprep_common.storage.corpus import ROW, placed, with_columns
from lmprep_common.storage.disk_array import DiskArray, concatenate, running_totals
from lmprep_common.storage.manifest import MarkerIds, Recipe, Source, TokenizerFacts
from lmprep_common.text.tokenizer import Tokenizer, load_tokenizer, open_tokenizer, require_one_tokenizer
from lmprep_common.text.tokenizer_files import TokenizerFile
from lmprep_common.tokens.finished import Stream, as_whole_outputs

_ROWS_AT_ONCE = 1 << 16
_WINDOW_TOKENS = 1 << 22
_last_loaded: list[Any] = []


def paths_of(given: Any) -> list[str]:
    """The `input` key, sorted. A prefix is kept although no file has that name."""
    return as_whole_outputs(path for pattern in patterns_of(given) for path in expand(pattern) or [pattern])


class Documents:
    """`given` describes the tokenizer of another tool's files. Ours carry their own."""

    def __init__(self, stream: Stream, given: TokenizerSettings) -> None:
        self.stream, self._given = stream, given
        self._saved = stream.manifest.tokenizer if stream.manifest else None
        self.markers = stream.entry.markers if stream.entry else None
        if self._saved and (given.path or given.vocab_file):
            other = _loaded(given)[0]
            try:
                require_one_tokenizer([(stream.path, self.saved_tokenizer), (other.name, other.saved)])
            except UserError:
                raise UserError(f"{stream.path} carries its own tokenizer. Leave out tokenizer={other.name}.") from None
        if self.markers and given.eos_id not in (None, self.eos_id):
            raise UserError(f"{stream.path} ends its documents with {self.eos_id}. Leave out tokenizer.eos_id.")

    def open_tokenizer(self, special_tokens: str = "match") -> Tokenizer | None:
        if self._saved:
            file = TokenizerFile(self._saved.name, self.saved_tokenizer)
            return open_tokenizer(file, TokenizerSettings(), special_tokens, "reference")
        is_given = self.stream.kind.holds_tokens and (self._given.path or self._given.vocab_file)
        return _loaded(self._given)[0] if is_given else None

    @property
    def saved_tokenizer(self) -> bytes:
        if self._saved:
            return (self.stream.folder / self._saved.file).read_bytes()
        return self.tokenizer.saved if self.tokenizer else b""

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self.open_tokenizer()

    @functools.cached_property
    def facts(self) -> TokenizerFacts | None:
        return self._saved or (_loaded(self._given)[1] if self.tokenizer else None)

    @property
    def eos_id(self) -> int | None:
        markers = self.markers or MarkerIds([], [])
        separator = markers.before[:1] if self.stream.kind.starts_with_separator else markers.after[-1:]
        candidates = [*separator, self._given.eos_id, self.facts.eos_id if self.facts else None]
        return next((token for token in candidates if token is not None), None)

    @property
    def has_boundaries(self) -> bool:
        return bool(self.stream.entry or self.stream.pairs) or self.eos_id is not None

    @functools.cached_property
    def count(self) -> int:
        return self.stream.entry.counts.written if self.stream.entry else sum(map(len, self.rows()))

    @property
    def origins(self) -> list[Source]:
        """What the rows' `source` numbers stand for. Another tool's files are their own source."""
        entry = self.stream.entry
        return entry.sources if entry else [Source(str(path), "tokens", None) for path in self.stream.token_files]

    @functools.cached_property
    def recipes(self) -> list[Recipe]:
        """Release 0.1 did not note whether a script had its own `encode`, but those that it shipped had none."""
        if not (manifest := self.stream.manifest):
            return []
        is_shipped = released_name(manifest.script.text) not in (None, "export_tokens", "mix_tokens")
        return [
            replace(r, own_encoding=False) if is_shipped and r.own_encoding is None else r for r in manifest.recipes
        ]

    @functools.cached_property
    def is_chat(self) -> np.ndarray:
        """For each source. A conversation has no markers, whatever the plain text beside it has."""
        return np.array([s.recipe is not None and bool(self.recipes[s.recipe].chat) for s in self.origins])

    @functools.cached_property
    def indexed_sequences(self) -> DiskArray | None:
        """Their lengths, if an index says which of them make up each document."""
        pairs = self.stream.pairs
        is_known = pairs and not (self.stream.entry and pairs[0].layout == "retmmap")
        return concatenate([pair.sequence_lengths for pair in pairs], "<i4") if is_known else None

    @functools.cached_property
    def table(self) -> DiskArray | None:
        return npy.read(self.stream.folder / self.stream.entry.table) if self.stream.entry else None

    def rows(self) -> Iterator[np.ndarray]:
        """Blocks of ROW. For another tool's files, `line` counts documents and `hash` is 0."""
        if self.table is not None:
            return placed(self.table_rows(0, len(self.table)))
        if self.stream.pairs:
            return placed(rows for n, pair in enumerate(self.stream.pairs) for rows in _indexed_rows(pair, n))
        if self.eos_id is None:
            raise UserError(f"{self.stream.path} does not say where documents end. Give tokenizer.eos_id.")
        return placed(self._separated_rows())

    def pick(self, numbers: Sequence[int]) -> list[Any]:
        """The rows of these documents, in the order asked for."""
        if outside := [number for number in numbers if not 0 <= number < self.count]:
            raise UserError(f"There is no document {outside[0]}: they count from 0 to {self.count - 1:,}.")
        wanted, found, first = np.array(numbers, np.int64), np.empty(len(numbers), ROW), 0
        for rows in self.rows():
            here = (first <= wanted) & (wanted < first + len(rows))
            found[here] = rows[wanted[here] - first]
            if (first := first + len(rows)) > wanted.max(initial=0):
                break
        return list(found)

    def at_random(self, count: int, seed: int) -> list[int]:
        return random.Random(seed).sample(range(self.count), min(count, self.count))

    def ids(self, row: Any, most: int | None = None) -> list[int]:
        start, length = int(row["start"]), int(row["length"])
        return self.stream.tokens.read(start, start + min(length, most or length)).tolist()

    def decode(self, ids: Sequence[int]) -> str:
        if not self.stream.kind.holds_tokens:
            return bytes(ids).decode(errors="replace")
        return self.tokenizer.decode(ids) if self.tokenizer else "".join(f" {token}" for token in ids)

    def origin(self, row: Any) -> str:
        source = self.origins[row["source"]]
        units = dict.fromkeys(("tar", "zip", "dat", "wet"), "record") | {"parquet": "row", "arrow": "row"}
        unit = (units | {"tokens": "document"}).get(source.format.partition(":")[0], "line")
        return f"{source.path}, {unit} {row['line']}"

    def table_rows(self, first: int, stop: int) -> Iterator[np.ndarray]:
        """Blocks of ROW, not yet placed."""
        assert self.table is not None
        if (sequences := self._sequence_counts) is not None and len(sequences) != len(self.table):
            raise UserError(f"{self.stream.path}.idx and its document table disagree on the number of documents.")
        for start in range(first, stop, _ROWS_AT_ONCE):
            rows = with_columns(self.table.read(start, min(start + _ROWS_AT_ONCE, stop)), ROW)
            rows["sequences"] = 1 if sequences is None else sequences.read(start, start + len(rows))
            yield rows

    @functools.cached_property
    def _sequence_counts(self) -> DiskArray | None:
        if self.indexed_sequences is None:
            return None
        bounds = [pair.document_bounds for pair in self.stream.pairs]
        return DiskArray("<i8", [len(each) - 1 for each in bounds], lambda n, a, b: np.diff(bounds[n].read(a, b + 1)))

    def _separated_rows(self) -> Iterator[np.ndarray]:
        """A document belongs to the file in which it ends. What follows the last separator is one too."""
        position = last_end = 0
        for source, piece in enumerate(self.stream.pieces):
            line = 1
            for block in piece.blocks():
                ends = position + np.flatnonzero(block == self.eos_id) + 1
                position += len(block)
                if position == len(self.stream.tokens):
                    ends = np.union1d(ends, [position])
                for at in range(0, len(ends), _ROWS_AT_ONCE):
                    some = ends[at : at + _ROWS_AT_ONCE]
                    yield _new_rows(np.diff(some, prepend=last_end), 1, source, line)
                    line, last_end = line + len(some), int(some[-1])


def _loaded(given: TokenizerSettings) -> tuple[Tokenizer, TokenizerFacts]:
    """Once for all the files that a command names."""
    if not (_last_loaded and _last_loaded[0] is given):
        tokenizer = load_tokenizer(given, "match", "reference")
        _last_loaded[:] = given, tokenizer, TokenizerFacts(**tokenizer.describe())
    return _last_loaded[1], _last_loaded[2]


def windows(blocks: Iterable[np.ndarray], tokens: DiskArray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Rows that lie end to end, a few megabytes at a time, with their ids and where in those each one ends."""
    for block in blocks:
        for rows in np.split(block, np.flatnonzero(np.diff(block["start"] // _WINDOW_TOKENS)) + 1):
            start, ends = int(rows["start"][0]), np.cumsum(rows["length"], dtype=np.int64)
            yield rows, tokens.read(start, start + int(ends[-1])), ends


def index_problem(pair: Pair) -> str | None:
    position = 0
    for starts in running_totals(pair.sequence_lengths.blocks()):
        stop = position + len(starts)
        if (pair.sequence_lengths.read(position, stop) < 0).any():
            return "has a negative length"
        if not np.array_equal(starts * pair.start_unit, pair.sequence_starts.read(position, stop)):
            return "has offsets that do not follow from its lengths"
        position = stop
    last = 0
    for bounds in pair.document_bounds.blocks():
        if (np.diff(bounds, prepend=last) < 0).any():
            return "has documents that are out of order"
        last = int(bounds[-1])
    return None


def _indexed_rows(pair: Pair, source: int) -> Iterator[np.ndarray]:
    count = len(pair.document_bounds) - 1
    for start in range(0, count, _ROWS_AT_ONCE):
        bounds = pair.document_bounds.read(start, min(start + _ROWS_AT_ONCE, count) + 1)
        if bounds[0] < 0 or (np.diff(bounds) < 0).any() or bounds[-1] > len(pair.sequence_lengths):
            raise UserError("A Megatron index is damaged. action=verify names it.")
        totals = np.cumsum(np.append(0, pair.sequence_lengths.read(int(bounds[0]), int(bounds[-1]))), dtype=np.int64)
        yield _new_rows(np.diff(totals[bounds - bounds[0]]), np.diff(bounds), source, start + 1)


def _new_rows(lengths: np.ndarray, sequences: Any, source: int, first_line: int) -> np.ndarray:
    if lengths.max() >= 2**31:
        raise UserError("A document has over 2^31 tokens. Is tokenizer.eos_id the right separator?")
    rows = np.zeros(len(lengths), ROW)
    rows["length"], rows["sequences"], rows["source"] = lengths, sequences, source
    rows["line"] = np.arange(first_line, first_line + len(rows))
    return rows
