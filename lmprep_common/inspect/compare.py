"""Tells whether two outputs hold the same data and, if not, where and why they differ."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.documents.record_set import RecordSet
from lmprep_common.inspect import recipe_file
from lmprep_common.inspect.filtered import place_of
from lmprep_common.inspect.frames import barred, excerpt
from lmprep_common.inspect.history import chain_of
from lmprep_common.inspect.job_facts import JobFacts, differences, facts_of
from lmprep_common.inspect.labelled import labelled
from lmprep_common.inspect.passages import TokenRange, passage_of
from lmprep_common.messages import counted, some_of
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.manifest import Manifest, Output
from lmprep_common.tokens.document_set import DocumentSet
from lmprep_common.tokens.own_set import OwnSet
from lmprep_common.tokens.token_set import TokenSet

_CONTEXT = 30  # tokens on each side of the first that differs


@dataclass(kw_only=True)
class DocumentAtOdds:
    """One output's side of the first document that differs."""

    output: str
    document: int | None  # None if the files do not say where documents end
    origin: str | None  # None if this output has no such document
    text: str


@dataclass(kw_only=True)
class Comparison:
    """This is printed as JSON, and docs/tools.md describes its keys."""

    same: bool = True
    data: list[str] = field(default_factory=list)  # how the data differs, or what was found to be equal
    causes: list[str] = field(default_factory=list)  # how the jobs differ
    first: list[DocumentAtOdds] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [labelled({"same" if self.same else "DIFFERENT": self.data, "because": self.causes[:50]})]
        for side in self.first:
            if side.origin:
                lines += [labelled({"in": [f"{side.output}, from {side.origin}"]}), barred(side.text)]
            else:
                lines.append(labelled({"in": [f"{side.output}: nothing"]}))
        return "\n".join(lines)


def data_files(manifest: Manifest) -> list[Output]:
    """Lists an output's files of tokens, masks and documents. The others may hold paths or commands."""
    names: set[str] = set()
    for info in manifest.streams:
        names.update(info.files, info.masks, [info.table])
    return [output for output in manifest.outputs if output.name in names]


def with_recipe(document_set: OwnSet, recipe_path: Path) -> Comparison:
    """Reads an output's files, and compares them with the checksums in a recipe."""
    recipe = recipe_file.load(recipe_path)
    written = {output.name for output in data_files(document_set.manifest)}
    expected = {output.name: output for output in recipe.data}
    problems = [f"{name} is not in the recipe" for name in sorted(written - expected.keys())]
    for name, output in expected.items():
        path = document_set.folder / name
        if name not in written or not path.is_file():
            problems.append(f"{name} is missing")
        elif path.stat().st_size != output.size:
            problems.append(f"{name} has {path.stat().st_size:,} bytes, not {output.size:,}")
    present = [output for name, output in expected.items() if name in written]
    problems += manifests.with_wrong_checksum(present, document_set.folder)
    if not problems:
        return Comparison(data=[f"{counted(len(expected), 'file')} with the recorded checksums"])
    causes = differences(_chain(document_set), [job.facts for job in recipe.jobs])
    return Comparison(same=False, data=[some_of(problems, 10)], causes=causes)


def of_outputs(ours: list[DocumentSet], theirs: list[DocumentSet]) -> Comparison:
    """Compares the documents of two outputs, set by set. Their formats and the names of their files do not count."""
    result = Comparison()
    if len(ours) != len(theirs):
        result.same = False
        result.data.append(f"the first has {counted(len(ours), 'set')} of tokens, and the second {len(theirs):,}")
    else:
        for one, other in zip(ours, theirs, strict=True):
            _compare_sets(one, other, result)
    if not result.same and isinstance(ours[0], OwnSet) and isinstance(theirs[0], OwnSet):
        result.causes = differences(_chain(ours[0]), _chain(theirs[0]))
        if not result.causes:
            result.causes = ["no setting, code or input is known to differ. action=verify looks for damage"]
    return result


def _chain(document_set: OwnSet) -> list[JobFacts]:
    return [facts_of(job) for job in chain_of(document_set)]


def _compare_sets(one: DocumentSet, other: DocumentSet, result: Comparison) -> None:
    if isinstance(one, RecordSet) and isinstance(other, RecordSet):
        _compare_records(one, other, result)
    elif isinstance(one, TokenSet) and isinstance(other, TokenSet) and one.format.is_text == other.format.is_text:
        _compare_tokens(one, other, result)
    else:
        raise UserError(f"The formats {one.format.name} and {other.format.name} hold different kinds of data.")


def _compare_tokens(one: TokenSet, other: TokenSet, result: Comparison) -> None:
    label = f"{one.info.name}: " if one.manifest and len(one.manifest.streams) > 1 else ""
    token = _first_token_at_odds(one, other)
    document = None
    if one.has_boundaries and other.has_boundaries:
        document = _first_document_at_odds(one, other, token)
    if token is None and document is None:
        problem = _layout_problem(one, other)
        result.same &= problem is None
        result.data.append(label + (problem or _size_of(one)))
        return

    result.same = False
    place = f"token {token:,}" if document is None else f"document {document:,}"
    result.data.append(f"{label}{_size_of(one)}, and {_size_of(other)}; the first to differ is {place}")
    if not result.first:
        result.first = [_side(token_set, document, token) for token_set in (one, other)]


def _compare_records(one: RecordSet, other: RecordSet, result: Comparison) -> None:
    """Compares whole records, whichever format and compression they are in."""
    size = counted(len(one), "record")
    for number, (ours, theirs) in enumerate(zip_longest(one.records(), other.records())):
        if ours is None or theirs is None or _spelled(ours.value) != _spelled(theirs.value):
            result.same = False
            other_size = counted(len(other), "record")
            result.data.append(f"{size}, and {other_size}; the first to differ is document {number:,}")
            result.first = [_record_side(each, number) for each in (one, other)]
            return
    result.data.append(size)


def _record_side(records: RecordSet, number: int) -> DocumentAtOdds:
    if number >= len(records):
        return DocumentAtOdds(output=records.path, document=number, origin=None, text="")
    (document,) = records.pick([number])
    origin = place_of(records, document.source, document.line)["origin"]
    return DocumentAtOdds(output=records.path, document=number, origin=origin, text=records.text(number))


def _spelled(record: Any) -> str:
    """Spells a record, so that NaN equals NaN and the order of its fields does not count."""
    return json.dumps(dict(record) if isinstance(record, Mapping) else record, sort_keys=True, default=repr)


def _size_of(token_set: TokenSet) -> str:
    size = counted(len(token_set.tokens), "byte" if token_set.format.is_text else "token")
    if token_set.has_boundaries:
        return f"{counted(len(token_set), 'document')} of {size}"
    return size


def _first_token_at_odds(one: TokenSet, other: TokenSet) -> int | None:
    """Finds the first offset at which the ids or the loss masks differ."""
    found = [_first_difference(*(each.with_eos_last(each.tokens).blocks() for each in (one, other)))]
    if one.has_mask or other.has_mask:
        found.append(_first_difference(*(each.with_eos_last(each.loss_mask).blocks() for each in (one, other))))
    return _earliest(found)


def _first_document_at_odds(one: TokenSet, other: TokenSet, token: int | None) -> int | None:
    """Finds the first document whose length differs, or that holds the offset `token`."""
    found = [_first_difference(_column(one, "length"), _column(other, "length"))]
    if token is not None:
        ended = 0
        for rows in one.rows():
            ended += int(np.count_nonzero(rows["start"] + rows["length"] <= token))
        found.append(ended)
    return _earliest(found)


def _layout_problem(one: TokenSet, other: TokenSet) -> str | None:
    """Says how equal documents would still reach a trainer differently, if they would."""
    if one.packed_rows and other.packed_rows:
        if one.packed_rows.packing.length != other.packed_rows.packing.length:
            return "the documents are the same, but their rows differ in length"
        pieces = [_piece_values(each.packed_rows.all_pieces()) for each in (one, other) if each.packed_rows]
        if _first_difference(*pieces) is not None:
            return "the documents are the same, but they are packed into other rows"
    elif one.packed_rows or other.packed_rows:
        return "the documents are the same, but only one output is packed"
    sequences = [each.indexed_sequences for each in (one, other)]
    blocks = [lengths.blocks() for lengths in sequences if lengths is not None]
    if len(blocks) == 2 and _first_difference(*blocks) is not None:
        return "the documents are the same, but they are split into other sequences"
    return None


def _piece_values(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Leaves out where the pieces lie in the files, which depends on the format."""
    for pieces in blocks:
        yield np.stack([pieces[name].astype(np.int64) for name in ("row", "start", "length")], axis=1).ravel()


def _column(token_set: TokenSet, name: str) -> Iterator[np.ndarray]:
    return (rows[name] for rows in token_set.rows())


def _earliest(places: list[int | None]) -> int | None:
    return min((place for place in places if place is not None), default=None)


def _first_difference(first: Iterable[np.ndarray], second: Iterable[np.ndarray]) -> int | None:
    """Finds the first index at which two runs of values differ, or one of them ends. Their blocks need not line up."""
    others = (block for block in second if len(block))
    rest = np.empty(0)
    done = 0
    for block in first:
        while len(block):
            if not len(rest):
                rest = next(others, rest)
            size = min(len(block), len(rest))
            if not size:
                return done
            differs = block[:size] != rest[:size]
            if differs.any():
                return done + int(differs.argmax())
            block = block[size:]
            rest = rest[size:]
            done += size
    if len(rest) or next(others, None) is not None:
        return done
    return None


def _side(token_set: TokenSet, number: int | None, token: int | None) -> DocumentAtOdds:
    """Describes one output's document, with the text around the offset `token`."""
    document = None
    whole = TokenRange(0, len(token_set.tokens))
    if number is not None:
        if number >= len(token_set):
            return DocumentAtOdds(output=token_set.path, document=number, origin=None, text="")
        (document,) = token_set.pick([number])
        whole = TokenRange(document.start, document.stop)
    middle = whole.stop if token is None else min(token, whole.stop)
    shown = TokenRange(max(whole.start, middle - _CONTEXT), min(whole.stop, middle + _CONTEXT))
    passage = passage_of(token_set, document, [shown])
    origin = passage.get("origin", f"token {shown.start:,}")
    return DocumentAtOdds(output=token_set.path, document=number, origin=origin, text=excerpt(token_set, passage))
