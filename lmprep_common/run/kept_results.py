"""What an extended job takes from its old output: the documents of the old inputs."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from lmprep_common.formats import npy
from lmprep_common.reading.files import InputFile
from lmprep_common.run.layout import Layout, TokenRange
from lmprep_common.run.ledger import LedgerShape
from lmprep_common.run.results import Cause, InputResults, KeyTotals
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import DROPPED_ROW, Corpus, joined_corpora, regrouped, with_offsets
from lmprep_common.storage.disk_array import DiskArray, as_backing_array
from lmprep_common.storage.manifest import Manifest, Recipe, TokenSetInfo
from lmprep_common.storage.row_order import selection, sorted_rows
from lmprep_common.tokens.own import OwnTokenSet
from lmprep_common.urls import without_secrets

_LINE_BITS = 40  # in the key by which rows are put back in input order


@dataclass(kw_only=True)
class OldOutput:
    """The output that is extended."""

    token_sets: list[OwnTokenSet]  # one for each key
    places: list[int]  # the number that each of its inputs has in the job

    @property
    def manifest(self) -> Manifest:
        return self.token_sets[0].manifest

    @property
    def folder(self) -> Path:
        return self.token_sets[0].folder

    def appended_to(self, new_arrays: list[DiskArray], shape: LedgerShape) -> list[DiskArray]:
        """Returns the job's backing arrays: each has the new inputs' values, and then this output's."""
        old_arrays = shape.in_order((each.tokens, each.loss_mask) for each in self.token_sets)
        return [as_backing_array([new, old], new.dtype) for new, old in zip(new_arrays, old_arrays, strict=True)]


class KeptResults(InputResults):
    """What the old output holds. `files` are all of the job's inputs, and `layout` has its backing arrays."""

    def __init__(self, old: OldOutput, files: list[InputFile], shape: LedgerShape, layout: Layout) -> None:
        self.inputs = old.places
        self._old = old
        self._files = files
        self._shape = shape
        self._layout = layout
        self._old_numbers = {place: number for number, place in enumerate(old.places)}
        self._corpora: dict[int, list[Corpus]] = {}  # by key, one for each old input
        self._bad_records = _bad_records_by_path(old)
        self.totals = [self._totals_of(token_set.info) for token_set in old.token_sets]

    def add_recipes_to(self, recipes: list[Recipe]) -> None:
        """`recipes` has the job's own for each key. Old inputs that were treated in another way keep theirs."""
        for key, total in enumerate(self.totals):
            numbers = {_way_of(recipes[key]): key}
            for source in total.sources.values():
                assert source.recipe is not None
                recipe = self._old.token_sets[key].recipes[source.recipe]
                if _way_of(recipe) not in numbers:
                    numbers[_way_of(recipe)] = len(recipes)
                    recipes.append(recipe)
                source.recipe = numbers[_way_of(recipe)]

    def add_files_to(self, layout: Layout) -> None:
        for key, token_set in enumerate(self._old.token_sets):
            ranges = {}
            sizes = [len(piece) for piece in token_set.pieces]
            files = {self._shape.ids_of(key): token_set.token_files, self._shape.mask_of(key): token_set.mask_files}
            for array, paths in files.items():
                if array is None:
                    continue
                start = len(layout.backing_arrays[array]) - sum(sizes)
                for path, size in zip(paths, sizes, strict=True):
                    ranges[path] = TokenRange(array, start, start + size)
                    start += size
            layout.add_finished(token_set, ranges)

    def corpus(self, key: int, inputs: Sequence[int]) -> Corpus:
        if key not in self._corpora:
            self._corpora[key] = list(self._corpus_of_each_input(key))
        return joined_corpora([self._corpora[key][self._old_numbers[input]] for input in inputs])

    def members(self, key: int, input: int) -> Iterator[tuple[str, Corpus]]:
        yield self._files[input].path, self.corpus(key, [input])

    def dropped(self, key: int, input: int, causes: dict[Cause, int]) -> Iterator[np.ndarray]:
        info = self._old.token_sets[key].info
        if not info.dropped_table:
            return
        table = npy.read(self._old.folder / info.dropped_table)
        new_causes = np.array([causes[cause] for cause in info.causes])

        def first_row_of(source: int) -> int:
            return bisect_left(range(len(table)), source, key=lambda row: table.read(row, row + 1)["source"][0])

        number = self._old_numbers[input]
        for rows in table.part(first_row_of(number), first_row_of(number + 1)).blocks():
            rows["source"] = input
            rows["cause"] = new_causes[rows["cause"]]
            yield rows.astype(DROPPED_ROW)

    def bad_records(self, input: int) -> Iterator[bytes]:
        old_path = self._old.token_sets[0].info.sources[self._old_numbers[input]].path
        for line in self._bad_records[old_path]:
            record = json.loads(line) | {"file": without_secrets(self._files[input].path)}
            yield manifests.encode(record, indent=None)

    def checksum(self, input: int) -> str | None:
        return self._old.manifest.inputs[self._old_numbers[input]].crc32

    def _totals_of(self, info: TokenSetInfo) -> KeyTotals:
        totals = KeyTotals(counts=info.counts, causes=set(info.causes))
        totals.lists_drops = bool(info.dropped_table) or not info.counts.dropped
        for place, source in zip(self._old.places, info.sources, strict=True):
            totals.sources[place] = replace(source, path=without_secrets(self._files[place].path))
        return totals

    def _whole_corpus(self, key: int) -> Corpus:
        token_set = self._old.token_sets[key]
        mask = self._shape.mask_of(key)

        def old_values(array: int) -> DiskArray:
            backing = self._layout.backing_arrays[array]
            return token_set.with_eos_last(backing.part(len(backing) - len(token_set.tokens), len(backing)))

        return Corpus(
            tokens=old_values(self._shape.ids_of(key)),
            mask=None if mask is None else old_values(mask),
            sequence_lengths=token_set.sequence_lengths,
            documents=len(token_set),
            rows=token_set.rows,
            scratch=self._layout.scratch,
        )

    def _corpus_of_each_input(self, key: int) -> Iterator[Corpus]:
        """Yields the documents of each old input in the order of their lines, also if the output was shuffled."""
        token_set = self._old.token_sets[key]
        sources = token_set.info.sources
        whole = self._whole_corpus(key)
        bounds = list(accumulate((source.documents for source in sources), initial=0))
        if not _is_sorted(map(_input_order, whole.rows())):
            key_bounds = (0, len(sources) << _LINE_BITS)
            ordered = sorted_rows(whole.rows(), whole.documents, _input_order, whole.scratch, key_bounds)
            for rows in regrouped(ordered, bounds):
                yield selection(whole, self._renumbered(rows))
            return
        first_token = 0
        first_sequence = 0
        for number, source in enumerate(sources):
            documents = range(bounds[number], bounds[number + 1])
            tokens = range(first_token, first_token + source.tokens)
            corpus = self._stretch_of(whole, token_set, documents, tokens, first_sequence)
            yield corpus
            first_token = tokens.stop
            first_sequence += len(corpus.sequence_lengths)

    def _stretch_of(
        self, whole: Corpus, token_set: OwnTokenSet, documents: range, tokens: range, first_sequence: int
    ) -> Corpus:
        def rows() -> Iterator[np.ndarray]:
            return with_offsets(self._renumbered(token_set.table_rows(documents.start, documents.stop)))

        sequences = sum(int(block["sequences"].sum(dtype=np.int64)) for block in rows())
        return Corpus(
            tokens=whole.tokens.part(tokens.start, tokens.stop),
            mask=None if whole.mask is None else whole.mask.part(tokens.start, tokens.stop),
            sequence_lengths=whole.sequence_lengths.part(first_sequence, first_sequence + sequences),
            documents=len(documents),
            rows=rows,
        )

    def _renumbered(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Gives the rows of one input the number that it has now."""
        for rows in blocks:
            rows["source"] = self._old.places[rows["source"][0]]
            yield rows


def _bad_records_by_path(old: OldOutput) -> dict[str, list[bytes]]:
    lines = defaultdict(list)
    for file in old.manifest.outputs:
        if file.name.endswith(manifests.BAD_RECORDS):
            for line in (old.folder / file.name).read_bytes().splitlines():
                lines[json.loads(line)["file"]].append(line)
    return lines


def _way_of(recipe: Recipe) -> str:
    """Returns a text that is equal for recipes that treat a document alike."""
    return json.dumps(replace(recipe, edited_by_script=False), default=vars, sort_keys=True)


def _input_order(rows: np.ndarray) -> np.ndarray:
    return rows["source"].astype(np.uint64) << np.uint64(_LINE_BITS) | rows["line"]


def _is_sorted(blocks: Iterable[np.ndarray]) -> bool:
    last = np.uint64(0)
    for keys in blocks:
        if (np.append(last, keys[:-1]) > keys).any():
            return False
        last = keys[-1]
    return True
