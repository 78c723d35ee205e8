"""Checks token files against their manifest and against themselves."""

import glob
import os
import shlex
from collections.abc import Iterator

import numpy as np

from lmprep_common import UserError
from lmprep_common.inspect.findings import Findings
from lmprep_common.inspect.history import input_path
from lmprep_common.inspect.opening import tokens_in
from lmprep_common.status.jobs import command_of
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.manifest import MarkerIds
from lmprep_common.tokens.document_set import DocumentSet
from lmprep_common.tokens.own_set import OwnSet
from lmprep_common.tokens.packed import PackedRows
from lmprep_common.tokens.rows import Window, windows
from lmprep_common.tokens.token_set import TokenSet
from lmprep_common.urls import is_url


def check_files(document_sets: list[OwnSet], findings: Findings) -> None:
    """Checks every file of the output that these sets belong to, and looks for files that do not belong there."""
    manifest = document_sets[0].manifest
    folder = document_sets[0].folder
    problems = manifests.missing_or_resized(manifest, folder) + manifests.with_wrong_checksum(manifest.outputs, folder)
    findings.add(f"sizes and checksums of {len(manifest.outputs):,} files", problems)

    names = set()
    for info in manifest.streams:
        names.update(info.files)
    in_series = set()
    for pattern in {document_sets[0].format.series_glob(name) for name in names}:
        in_series.update(glob.glob(pattern, root_dir=folder))
    for name in sorted(in_series - names):
        findings.problems.append(f"{folder / name} is not of this job, but a trainer would read it")


def repair_of(document_set: OwnSet) -> str:
    """Gives the command that makes an output anew. A finished job is never run again, so its manifest goes first."""
    job = document_set.manifest
    for file in job.inputs:
        path = input_path(job, file)
        if not is_url(path) and not os.path.exists(path):  # the command would fail, with the manifest already gone
            return f"# {document_set.folder} cannot be made anew until its input {path!r} is back"
    command = command_of(job, document_set.folder, "overwrite=true")
    return f"rm {shlex.quote(str(document_set.manifest_path))} && {command}"


def check_contents(document_set: DocumentSet, findings: Findings) -> None:
    """Checks what the files hold: their index, ids, rows, mask, counts and separators."""
    token_set = tokens_in(document_set)
    if token_set:
        if token_set.index.pairs:
            problems = token_set.index.problems()
            findings.add("index", problems)
            if problems:
                return
        _check_ids(token_set, findings)
        if token_set.packed_rows:
            _check_rows(token_set, token_set.packed_rows, findings)
        if token_set.has_mask:
            _check_mask(token_set, findings)
    if isinstance(document_set, OwnSet):
        _check_counts(document_set, findings)
    else:
        findings.unchecked.append(f"checksums, counts and sources: {document_set.path} has no manifest")
    if token_set:
        _check_separators(token_set, findings)


def _check_ids(token_set: TokenSet, findings: Findings) -> None:
    dtypes = {piece.dtype.name for piece in token_set.pieces}
    if len(dtypes) > 1:
        findings.problems.append(f"{token_set.path} mixes {' and '.join(sorted(dtypes))}")
    facts = token_set.tokenizer_facts
    largest = facts.max_id if facts else None
    are_all_known = True
    for path, piece in zip(token_set.token_files, token_set.pieces, strict=True):
        for block in piece.blocks():
            unknown = _id_outside(block, largest)
            if unknown is not None:
                problem = f"{path} holds the id {unknown}, which is outside the vocabulary"
                _report_unless_custom(token_set, findings, problem)
                are_all_known = False
                break
    if are_all_known:
        findings.passed.append("no negative id" if largest is None else f"ids from 0 to at most {largest}")
    if largest is None:
        findings.unchecked.append("the largest id: give tokenizer.path")


def _id_outside(ids: np.ndarray, largest: int | None) -> int | None:
    if ids.min() < 0:
        return int(ids.min())
    if largest is not None and int(ids.max()) > largest:
        return int(ids.max())
    return None


def _check_rows(token_set: TokenSet, packed: PackedRows, findings: Findings) -> None:
    sizes = np.zeros(packed.packing.rows, np.uint32)
    for pieces in packed.all_pieces():
        np.add.at(sizes, pieces["row"], pieces["length"])
    if sizes.min() > 0 and sizes.max() <= packed.packing.length and sizes.sum() == len(token_set.tokens):
        findings.passed.append("packed rows")
    else:
        findings.problems.append(f"the rows of {token_set.path} do not hold its documents")


def _check_mask(token_set: TokenSet, findings: Findings) -> None:
    if all(block.max() <= 1 for block in token_set.stored_mask.blocks()):
        findings.passed.append("mask")
    else:
        findings.problems.append(f"the mask of {token_set.path} holds more than 0 and 1")


def _check_counts(own: OwnSet, findings: Findings) -> None:
    """Raises a `UserError` if the counts do not balance, since later checks rely on them."""
    counts = own.info.counts
    row_count = 0
    lengths_by_source = np.zeros(len(own.info.sources), np.int64)
    for rows in own.rows():
        row_count += len(rows)
        np.add.at(lengths_by_source, rows["source"], rows["length"].astype(np.int64))

    unbalanced = []
    taken = counts.read + counts.repeated
    accounted = counts.written + sum(counts.dropped.values())
    if taken != accounted:
        unbalanced.append(f"{taken:,} records were read or repeated, but {accounted:,} written or dropped")
    if counts.written != row_count:
        unbalanced.append(f"it counts {counts.written:,} documents, but the table has {row_count:,}")
    in_files = sum(own.info.documents_by_file)
    if own.info.documents_by_file and in_files != row_count:
        unbalanced.append(f"it counts {in_files:,} documents in its files, but the table has {row_count:,}")
    if isinstance(own, TokenSet):
        unbalanced += _unbalanced_tokens(own, lengths_by_source.tolist())
    if unbalanced:
        raise UserError(f"{own.manifest_path} does not balance: {'; '.join(unbalanced)}")
    findings.passed.append("counts")


def _unbalanced_tokens(token_set: TokenSet, in_table_by_source: list[int]) -> Iterator[str]:
    counted = token_set.info.counts.tokens
    for place, tokens in [("the files have", len(token_set.tokens)), ("the table has", sum(in_table_by_source))]:
        if counted != tokens:
            yield f"it counts {counted:,} tokens, but {place} {tokens:,}"
    for source, tokens in zip(token_set.info.sources, in_table_by_source, strict=True):
        if source.tokens != tokens:
            yield f"it counts {source.tokens:,} tokens from {source.path}, but the table has {tokens:,}"
            break


def _check_separators(token_set: TokenSet, findings: Findings) -> None:
    markers = token_set.info.markers
    if markers is None and token_set.eos_id is not None:
        markers = MarkerIds(before=[], after=[token_set.eos_id])
    if markers is None:
        findings.unchecked.append("separators: give tokenizer.eos_id")
        return
    if not markers.before and not markers.after:
        if any(recipe.own_encoding is not False for recipe in token_set.recipes):
            findings.unchecked.append("separators: only the script's own encoding knows them")
        return
    if token_set.index.is_retrieval:
        findings.unchecked.append("separators outside the sample: retmmap pads after them")
        return
    for window in windows(token_set.rows(), token_set.tokens):
        rows = window.rows
        is_plain_text = (rows["length"] > 0) & ~token_set.is_chat[rows["source"]]
        unmarked = rows[is_plain_text & ~_have_markers(window, markers)]
        if len(unmarked):
            problem = f"{token_set.path}: the document at token {unmarked['start'][0]} lacks its markers {markers}"
            _report_unless_custom(token_set, findings, problem)
            return
    findings.passed.append("separators")


def _have_markers(window: Window, markers: MarkerIds) -> np.ndarray:
    """Tells for each document whether it starts and ends with the markers."""
    lengths = window.rows["length"]
    is_marked = lengths >= len(markers.before) + len(markers.after)
    if not len(window.ids):
        return is_marked
    for offset, token in enumerate(markers.before):
        is_marked &= window.ids.take(window.ends - lengths + offset, mode="clip") == token
    for offset, token in enumerate(markers.after, -len(markers.after)):
        is_marked &= window.ids.take(window.ends + offset, mode="clip") == token
    return is_marked


def _report_unless_custom(token_set: TokenSet, findings: Findings, problem: str) -> None:
    """Records a problem, unless a script made the ids with its own code, and so may have meant it."""
    if any(recipe.own_encoding is not False for recipe in token_set.recipes):
        findings.unchecked.append(f"whether the script's own encoding meant this: {problem}")
    else:
        findings.problems.append(problem)
