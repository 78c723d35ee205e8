"""Joins finished outputs into one corpus for export, and refuses those that do not belong together."""

import logging
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from lmprep_common import UserError
from lmprep_common.formats import manifest as manifests
from lmprep_common.formats.corpus import Corpus, placed
from lmprep_common.formats.disk_array import DiskArray, concatenate, from_file, from_memory, spill
from lmprep_common.formats.reordering import spilled_rows
from lmprep_common.scripts.tools.documents import Documents, index_problem, windows
from lmprep_common.text.tokenizer import require_one_tokenizer

log = logging.getLogger(__name__)

Markers = dict[str, list[int]]


@dataclass
class Merged:
    corpus: Corpus
    markers: Markers | None  # None if another tool's files leave them unknown
    largest_id: int
    sources: list[dict[str, Any]]
    recipes: list[dict[str, Any]]


def require_compatible(inputs: list[Documents]) -> Documents | None:
    """The first input whose tokenizer is known, which then speaks for all."""
    for each in inputs:
        if each.stream.format == "text":
            raise UserError(f"{each.stream.path} holds text. Tokenize it first, with input_format=blocks.")
        if any(pair.layout == "retmmap" for pair in each.stream.pairs):
            raise UserError(f"{each.stream.path} is retmmap, whose padding would become data. Prepare it as mmap.")
        if not each.has_boundaries:
            raise UserError(f"{each.stream.path} does not say where documents end. Give tokenizer.eos_id.")
    known = [each for each in inputs if each.tokenizer_facts]
    require_one_tokenizer((each.stream.path, each.saved_tokenizer) for each in known)
    if not known and len({piece.dtype for each in inputs for piece in each.stream.pieces}) > 1:
        raise UserError("The inputs differ in dtype, so perhaps in tokenizer. If they share one, give tokenizer.path.")
    if len(known) < len(inputs) and len(inputs) + len(inputs[0].stream.pairs) > 2:
        log.warning("warning: files without a manifest do not name their tokenizer. They are taken to share one.")
    return known[0] if known else None


def require_intact(inputs: list[Documents]) -> None:
    """Or the export's new checksums would vouch for damaged tokens."""
    problems = [f"{each.stream.path} {p}" for each in inputs for p in map(index_problem, each.stream.pairs) if p]
    for path, manifest in {each.stream.manifest_path: each.manifest for each in inputs}.items():
        problems += manifests.with_wrong_checksum(manifest, path.parent) if path else []
    if problems:
        raise UserError(f"An input is damaged: {problems[0]}.")


def merge(inputs: list[Documents], eos: int | None, needs_eos: bool, scratch: Path) -> Merged:
    """With `needs_eos`, every document ends in `eos`."""
    parts = [_standardized(each, eos, needs_eos, scratch) for each in inputs]
    markers = [part.markers for part in parts]
    for each, other in zip(inputs, markers, strict=True):
        if other and other != (first := next(filter(None, markers))):
            raise UserError(f"{each.stream.path} has the markers {other}, but an earlier input has {first}.")
    sources: list[dict[str, Any]] = []
    recipes: list[dict[str, Any]] = []
    first_sources = []
    for part in parts:
        first_sources.append(len(sources))
        sources += [s | {"recipe": None if s["recipe"] is None else s["recipe"] + len(recipes)} for s in part.sources]
        recipes += part.recipes

    def rows() -> Iterator[np.ndarray]:
        for part, first_source in zip(parts, first_sources, strict=True):
            for block in part.corpus.rows():
                block["source"] += np.uint32(first_source)
                yield block

    corpus = Corpus(
        concatenate([part.corpus.tokens for part in parts]),
        concatenate([part.corpus.sequence_lengths for part in parts]),
        sum(part.corpus.documents for part in parts),
        lambda: placed(rows()),
        scratch,
    )
    return Merged(corpus, markers[0] if all(markers) else None, max(p.largest_id for p in parts), sources, recipes)


def eos_first(tokens: DiskArray, eos: int) -> DiskArray:
    """Moves each document's last token, the EOS, before it. Lengths stay as they are."""
    return concatenate([from_memory(np.array([eos], tokens.dtype)), tokens.part(0, len(tokens) - 1)])


def _standardized(documents: Documents, eos: int | None, needs_eos: bool, scratch: Path) -> Merged:
    tokens, rows, markers = documents.stream.tokens, documents.rows, documents.entry.get("markers")
    largest = (documents.tokenizer_facts or {}).get("max_id", 0)
    if not (documents.entry and largest and markers):
        surveyed, largest, markers = _survey(documents, eos, scratch)
        rows = lambda: placed(surveyed.blocks())  # noqa: E731
    if documents.stream.format == "llmc":
        first = tokens.read(0, 1)
        tokens = concatenate([tokens.part(1, len(tokens)), from_memory(first)])
        markers = markers and {"before": markers["before"][1:], "after": [*markers["after"], int(first[0])]}
    lengths = documents.indexed_sequences
    if needs_eos and eos is not None and not (markers and markers["after"][-1:] == [eos]):
        tokens, longer = _with_eos(tokens, rows(), eos, bool(markers), scratch)
        rows, lengths, largest = lambda: placed(longer.blocks()), None, max(largest, eos)
        markers = {"before": markers["before"], "after": [*markers["after"], eos]} if markers else _ending_in(eos)
    if lengths is None:
        lengths = spill((block["length"] for block in rows()), "<i4", scratch / secrets.token_hex(8))
    corpus = Corpus(tokens, lengths, documents.count, rows, scratch)
    return Merged(corpus, markers, largest, documents.sources, documents.manifest.get("recipes", []))


def _survey(documents: Documents, eos: int | None, scratch: Path) -> tuple[DiskArray, int, Markers | None]:
    """What a manifest would have told. With no source text, a document is known by the hash of its ids."""
    largest, all_end_in_eos = 0, eos is not None

    def hashed() -> Iterator[np.ndarray]:
        nonlocal largest, all_end_in_eos
        for rows, ids, ends in windows(documents.rows(), documents.stream.tokens):
            if ids.min(initial=0) < 0:
                raise UserError(f"{documents.stream.path} holds negative ids: they wrapped when it was written.")
            largest = max(largest, int(ids.max(initial=0)))
            all_end_in_eos = all_end_in_eos and bool(rows["length"].all() and (ids[ends - 1] == eos).all())
            if not documents.entry:
                pieces = np.split(ids.astype("<u4"), ends[:-1])
                rows["hash"] = np.fromiter((xxh3_64_intdigest(piece.data) for piece in pieces), np.uint64, len(rows))
            yield rows

    rows = spilled_rows(hashed(), scratch)
    guessed = _ending_in(eos) if eos is not None and all_end_in_eos else None
    return rows, largest, documents.entry.get("markers") or guessed


def _with_eos(
    tokens: DiskArray, blocks: Iterator[np.ndarray], eos: int, always: bool, scratch: Path
) -> tuple[DiskArray, DiskArray]:
    path = scratch / secrets.token_hex(8)

    def longer_rows(file: Any) -> Iterator[np.ndarray]:
        for rows, ids, ends in windows(blocks, tokens):
            lacks = always | (rows["length"] == 0) | (np.append(0, ids)[ends] != eos)
            file.write(np.insert(ids.astype("<u4"), ends[lacks], eos).data)
            rows["length"] += lacks
            rows["sequences"] = 1
            yield rows

    with path.open("wb") as file:
        rows = spilled_rows(longer_rows(file), scratch)
    return from_file(path, "<u4"), rows


def _ending_in(eos: int) -> Markers:
    return {"before": [], "after": [eos]}
