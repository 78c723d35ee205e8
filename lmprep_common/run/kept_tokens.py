"""The tokens that an extended job takes from its old output."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from lmprep_common.run.input_tokens import InputTokens
from lmprep_common.run.kept_results import OldOutput, ranges_at_end
from lmprep_common.run.layout import Layout
from lmprep_common.run.ledger import LedgerShape
from lmprep_common.storage.corpus import Corpus, joined_corpora, regrouped, with_offsets
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import Source
from lmprep_common.storage.row_order import selection, sorted_rows
from lmprep_common.tokens.finding import token_sets_of
from lmprep_common.tokens.own import OwnTokenSet

_LINE_BITS = 40  # in the key by which rows are put back in input order


class OldTokens(OldOutput):
    """An output of tokens that is extended. It has a token set for each key."""

    def __init__(self, manifest_path: Path, places: list[int], shape: LedgerShape) -> None:
        self.token_sets = token_sets_of(manifest_path)
        self.shape = shape
        super().__init__(self.token_sets[0].manifest, self.token_sets[0].folder, places)

    def arrays(self) -> list[DiskArray]:
        return self.shape.in_order((each.tokens, each.loss_mask) for each in self.token_sets)

    def add_files_to(self, layout: Layout) -> None:
        for key, token_set in enumerate(self.token_sets):
            sizes = [len(piece) for piece in token_set.pieces]
            ranges = ranges_at_end(layout, self.shape.ids_of(key), token_set.token_files, sizes)
            mask = self.shape.mask_of(key)
            if mask is not None:
                ranges |= ranges_at_end(layout, mask, token_set.mask_files, sizes)
            layout.add_finished(token_set, ranges)


class KeptTokens(InputTokens):
    """The tokens of the old inputs. `sources` has one for each input of the job, and `layout` its backing arrays."""

    def __init__(self, old: OldTokens, key: int, sources: list[Source], layout: Layout) -> None:
        self.inputs = old.places
        self._old = old
        self._key = key
        self._token_set = old.token_sets[key]
        self._sources = sources
        self._layout = layout
        self._corpora = list(self._corpus_of_each_input())

    def corpus(self, inputs: Sequence[int]) -> Corpus:
        return joined_corpora([self._corpora[self._old.numbers[input]] for input in inputs])

    def members(self, input: int) -> Iterator[tuple[str, Corpus]]:
        yield self._sources[input].path, self.corpus([input])

    def _whole_corpus(self) -> Corpus:
        token_set = self._token_set
        mask = self._old.shape.mask_of(self._key)

        def old_values(array: int) -> DiskArray:
            backing = self._layout.backing_arrays[array]
            return token_set.with_eos_last(backing.part(len(backing) - len(token_set.tokens), len(backing)))

        return Corpus(
            tokens=old_values(self._old.shape.ids_of(self._key)),
            mask=None if mask is None else old_values(mask),
            sequence_lengths=token_set.sequence_lengths,
            documents=len(token_set),
            rows=token_set.rows,
            scratch=self._layout.scratch,
        )

    def _corpus_of_each_input(self) -> Iterator[Corpus]:
        """Yields the documents of each old input in the order of their lines, also if the output was shuffled."""
        token_set = self._token_set
        sources = token_set.info.sources
        whole = self._whole_corpus()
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


def _input_order(rows: np.ndarray) -> np.ndarray:
    return rows["source"].astype(np.uint64) << np.uint64(_LINE_BITS) | rows["line"]


def _is_sorted(blocks: Iterable[np.ndarray]) -> bool:
    last = np.uint64(0)
    for keys in blocks:
        if (np.append(last, keys[:-1]) > keys).any():
            return False
        last = keys[-1]
    return True
