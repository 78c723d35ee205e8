"""Joins finished outputs into one corpus, in which each document ends as the format needs it to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.digests import digests
from lmprep_common.formats.format import Separator
from lmprep_common.storage.corpus import ROW, Corpus, constant, joined_corpora, with_offsets
from lmprep_common.storage.disk_array import DiskArray, as_backing_array, spill
from lmprep_common.storage.manifest import MarkerIds, Recipe, Source
from lmprep_common.storage.spans import merge_adjacent
from lmprep_common.tokens.rows import Window, windows
from lmprep_common.tokens.token_set import TokenSet

_LEAST_DOCUMENTS_FOR_A_GUESS = 20  # fewer may all end in a period by chance


class Backing(NamedTuple):
    """The tokens of all inputs end to end, and their masks if any has one. Any rank can copy from these."""

    tokens: DiskArray
    mask: DiskArray | None

    @classmethod
    def of(cls, token_sets: Sequence[TokenSet], padding: DiskArray | None = None) -> "Backing":
        """`padding` comes last, so that it can be copied like a document. It is not trained on."""
        tokens = [token_set.tokens for token_set in token_sets]
        masks = [token_set.loss_mask for token_set in token_sets]
        if padding is not None:
            tokens.append(padding)
            masks.append(constant(0, len(padding)))
        has_mask = any(token_set.has_mask for token_set in token_sets)
        return cls(as_backing_array(tokens), as_backing_array(masks) if has_mask else None)

    def arrays(self) -> list[DiskArray]:
        return [self.tokens] if self.mask is None else [self.tokens, self.mask]

    def is_all_of(self, corpus: Corpus) -> bool:
        """Whether the corpus has just these tokens in this order: no EOS had to be added, or moved."""
        if corpus.tokens.backing_array is not self.tokens or len(corpus.tokens) != len(self.tokens):
            return False
        return len(merge_adjacent(corpus.tokens.spans(0, len(corpus.tokens))).starts) == 1

    def part(self, start: int, stop: int) -> "Backing":
        return Backing(self.tokens.part(start, stop), None if self.mask is None else self.mask.part(start, stop))


@dataclass(kw_only=True)
class Merged:
    """All documents of an export's inputs, with what the manifest is to say of them."""

    corpus: Corpus
    markers: MarkerIds | None  # None if another tool's files leave them unknown
    largest_id: int
    sources: list[Source]
    recipes: list[Recipe]


@dataclass(kw_only=True)
class _Part:
    """The documents of one input."""

    token_set: TokenSet
    corpus: Corpus
    markers: MarkerIds | None
    largest_id: int
    last_id: int | None = None  # in which all its documents end, if they had to be read and there is such an id


def merge(
    token_sets: Sequence[TokenSet], backing: Backing, eos: int | None, separator: Separator, scratch: Path
) -> Merged:
    """Lays the inputs end to end. `separator` is the format's rule, and `eos` the id to add where that asks for one."""
    parts = []
    start = 0
    for token_set in token_sets:
        stop = start + len(token_set.tokens)
        parts.append(_opened(token_set, backing.part(start, stop), eos, scratch))
        start = stop
    _require_signs_of_one_tokenizer(parts, eos)
    parts = [_with_separators(part, eos, separator) for part in parts]

    corpora = []
    sources: list[Source] = []
    recipes: list[Recipe] = []
    for part in parts:
        corpora.append(_with_sources_from(len(sources), part.corpus))
        for source in part.token_set.info.sources:
            recipe = None if source.recipe is None else len(recipes) + source.recipe
            sources.append(replace(source, recipe=recipe))
        recipes += part.token_set.recipes
    return Merged(
        corpus=joined_corpora(corpora),
        markers=_common_markers(parts),
        largest_id=max(part.largest_id for part in parts),
        sources=sources,
        recipes=recipes,
    )


def _opened(token_set: TokenSet, values: Backing, eos: int | None, scratch: Path) -> _Part:
    """The input's documents as they are, but with any EOS last."""
    rows = token_set.rows
    markers = token_set.markers_with_eos_last
    facts = token_set.tokenizer_facts
    last_id = None
    if facts and markers:
        largest_id = facts.max_id
        documents = len(token_set)
    else:
        survey = _Survey(token_set)
        table = spill(survey.rows(), ROW, scratch)
        rows = table.blocks
        documents = len(table)
        largest_id = survey.largest_id
        last_id = survey.last_id
        if markers is None and eos is not None and last_id == eos and not survey.has_empty_documents:
            markers = MarkerIds(before=[], after=[eos])
    lengths = token_set.indexed_sequences
    if lengths is None:
        lengths = spill((block["length"] for block in rows()), "<i4", scratch)
    corpus = Corpus(
        tokens=token_set.with_eos_last(values.tokens),
        sequence_lengths=lengths,
        documents=documents,
        rows=rows,
        scratch=scratch,
        mask=None if values.mask is None else token_set.with_eos_last(values.mask),
    )
    return _Part(token_set=token_set, corpus=corpus, markers=markers, largest_id=largest_id, last_id=last_id)


class _Survey:
    """Finds out from the tokens what a manifest would have told. The facts are known once `rows` is used up."""

    def __init__(self, token_set: TokenSet) -> None:
        self._token_set = token_set
        self._last_ids: set[int] = set()
        self.largest_id = 0
        self.has_empty_documents = False

    @property
    def last_id(self) -> int | None:
        return min(self._last_ids) if len(self._last_ids) == 1 else None

    def rows(self) -> Iterator[np.ndarray]:
        """The set's rows. Where there is no source text, a document is known by the hash of its ids."""
        token_set = self._token_set
        for rows, ids, ends in windows(token_set.rows(), token_set.with_eos_last(token_set.tokens)):
            if ids.min(initial=0) < 0:
                raise UserError(f"{token_set.path} holds negative ids: they wrapped when it was written.")
            self.largest_id = max(self.largest_id, int(ids.max(initial=0)))
            is_filled = rows["length"] > 0
            self.has_empty_documents |= not is_filled.all()
            self._last_ids.update(np.unique(ids[ends[is_filled] - 1]).tolist())
            if token_set.table is None:
                rows["hash"] = digests(ids, rows["length"])
            yield rows


def _require_signs_of_one_tokenizer(parts: Sequence[_Part], eos: int | None) -> None:
    """Files that do not name their tokenizer can only be judged by the id in which their documents end."""
    unnamed = [part for part in parts if not part.token_set.tokenizer_facts]
    known = next((part.token_set for part in parts if part.token_set.tokenizer_facts), None)
    way_out = "If they do share a tokenizer, name it with tokenizer.path."
    if known:
        for part in unnamed:
            own_eos = part.token_set.eos_id if part.token_set.eos_id is not None else part.last_id
            if own_eos != eos:
                raise UserError(
                    f"{part.token_set.path} does not name its tokenizer, and its documents do not end in the id "
                    f"{eos}, as those of {known.path} would. {way_out}"
                )
        return
    by_last_id = {
        part.last_id: part.token_set.path
        for part in unnamed
        if part.last_id is not None and part.corpus.documents >= _LEAST_DOCUMENTS_FOR_A_GUESS
    }
    if len(by_last_id) > 1:
        endings = " and ".join(f"{last_id} in {path}" for last_id, path in by_last_id.items())
        raise UserError(f"The inputs seem to differ in tokenizer: all documents end in the id {endings}. {way_out}")


def _with_separators(part: _Part, eos: int | None, separator: Separator) -> _Part:
    """Ends the documents in `eos` where the format asks for it. If it is only wanted, a template's own end will do."""
    is_chat = part.token_set.is_chat
    is_marked = part.markers is not None and part.markers.after[-1:] == [eos]
    has_sure_markers = _has_sure_markers(part)
    plain_needs_eos = (separator is not Separator.OPTIONAL) & ~(has_sure_markers & is_marked)
    needs_eos = np.where(is_chat, separator is Separator.REQUIRED, plain_needs_eos)  # for each source
    if not needs_eos.any():
        return part
    if eos is None:
        if part.last_id is None:
            raise UserError(
                f"The documents of {part.token_set.path} do not end in an EOS, so in this format they would run "
                "together. Give tokenizer.eos_id, which adds one."
            )
        return part
    if part.markers is None:
        markers = MarkerIds(before=[], after=[eos])
    elif is_marked:
        markers = part.markers
    else:
        markers = MarkerIds(before=part.markers.before, after=[*part.markers.after, eos])
    # Where the markers are sure, an EOS at the end of plain text is the text's own, and not yet a marker.
    is_last_id_text = ~is_chat & has_sure_markers
    adder = _EosAdder(corpus=part.corpus, eos=eos, needs_eos=needs_eos, is_last_id_text=is_last_id_text)
    corpus = adder.copy(is_chat) if adder.is_needed() else part.corpus
    return replace(part, corpus=corpus, markers=markers, largest_id=max(part.largest_id, eos))


def _has_sure_markers(part: _Part) -> np.ndarray:
    """For each source, whether its documents have just the part's markers. A script's code may add or cut an EOS."""
    recipes = part.token_set.recipes
    sources = part.token_set.info.sources
    is_by_library = [source.recipe is None or recipes[source.recipe].own_encoding is False for source in sources]
    return np.array(is_by_library) & (part.markers is not None)


@dataclass(kw_only=True)
class _EosAdder:
    """Copies a corpus, with an EOS after each document that lacks it. The two flags are given for each source."""

    corpus: Corpus
    eos: int
    needs_eos: np.ndarray
    is_last_id_text: np.ndarray

    def is_needed(self) -> bool:
        return any(self._lacks_eos(window).any() for window in windows(self.corpus.rows(), self.corpus.tokens))

    def copy(self, is_chat: np.ndarray) -> Corpus:
        """After a conversation the EOS is not trained on, since the template did not put it there."""
        corpus = self.corpus
        tokens = self._lengthened(corpus.tokens, np.full(len(is_chat), self.eos))
        mask = None if corpus.mask is None else self._lengthened(corpus.mask, np.where(is_chat, 0, 1))
        table = spill(with_offsets(self._lengthened_rows()), ROW, corpus.scratch)
        lengths = table.column("length", "<i4")
        return replace(corpus, tokens=tokens, mask=mask, sequence_lengths=lengths, rows=table.blocks)

    def _lacks_eos(self, window: Window) -> np.ndarray:
        rows, ids, ends = window
        ends_in_eos = (rows["length"] > 0) & (np.append(0, ids)[ends] == self.eos)
        has_marker = ends_in_eos & ~self.is_last_id_text[rows["source"]]
        return self.needs_eos[rows["source"]] & ~has_marker

    def _lengthened_rows(self) -> Iterator[np.ndarray]:
        for window in windows(self.corpus.rows(), self.corpus.tokens):
            window.rows["length"] += self._lacks_eos(window)
            window.rows["sequences"] = 1
            yield window.rows

    def _lengthened(self, values: DiskArray, added: np.ndarray) -> DiskArray:
        """`added` has the value to append for each source."""
        dtype = np.result_type(values.dtype, np.min_scalar_type(added.max()))

        def blocks() -> Iterator[np.ndarray]:
            for window in windows(self.corpus.rows(), self.corpus.tokens):
                lacks = self._lacks_eos(window)
                start = int(window.rows["start"][0])
                block = values.read(start, start + len(window.ids)).astype(dtype)
                yield np.insert(block, window.ends[lacks], added[window.rows["source"][lacks]])

        return spill(blocks(), dtype, self.corpus.scratch)


def _with_sources_from(first: int, corpus: Corpus) -> Corpus:
    def renumbered() -> Iterator[np.ndarray]:
        for block in corpus.rows():
            block["source"] += np.uint32(first)
            yield block

    return replace(corpus, rows=renumbered)


def _common_markers(parts: Sequence[_Part]) -> MarkerIds | None:
    """The markers of the plain text, which must agree. Conversations have none of their own."""
    plain = [part for part in parts if part.markers and not part.token_set.is_chat.all()]
    for part in plain:
        if part.markers != plain[0].markers:
            raise UserError(
                f"{part.token_set.path} has the markers {part.markers}, but {plain[0].token_set.path} has "
                f"{plain[0].markers}. Prepare both with the same add_bos_token and EOS."
            )
    if any(part.markers is None for part in parts):
        return None
    return plain[0].markers if plain else parts[0].markers
