"""Checks token files against their manifest and against themselves."""

import glob
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.inspect.summary import command_of
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.manifest import MarkerIds
from lmprep_common.tokens.documents import Documents, index_problem, windows
from lmprep_common.tokens.finished import Stream

# Of a file in a series: HDF5's, a slice's or OLMo part's, an llm.c shard's or Parquet file's, a Megatron shard's.
_NUMBER = re.compile(
    r"\d+-00(?=\.h5$)|(?:(?<=_slice_)|(?<=_part_))\d+(?=\.npy$)|\d{6}(?=\.bin$)|\d{5}(?=\.parquet$)"
    r"|(?<=_)\d{5}(?=_.+\.(bin|idx)$)"
)


@dataclass
class Findings:
    passed: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)  # commands

    def add(self, check: str, problems: list[str]) -> None:
        self.problems += problems
        self.passed += [] if problems else [check]


def check_files(manifest_path: Path, findings: Findings) -> None:
    manifest, folder = manifests.load(manifest_path), manifest_path.parent
    problems = manifests.missing_or_resized(manifest, folder) + manifests.with_wrong_checksum(manifest.outputs, folder)
    findings.add(f"sizes and checksums of {len(manifest.outputs):,} files", problems)
    if problems:
        findings.repairs.append(repair_of(manifest_path))
    # A trainer's glob takes any file whose name differs from one of ours only in its numbers.
    names = [name for stream in manifest.streams for name in stream.files]
    shapes = {_NUMBER.sub("*", glob.escape(name)) for name in names}
    strays = {name for shape in shapes for name in glob.glob(shape, root_dir=folder)}.difference(names)
    findings.problems += [f"{folder / name} is not of this job, but a trainer would read it" for name in sorted(strays)]


def repair_of(manifest_path: Path) -> str:
    """A finished job is never run again, so its manifest has to go first."""
    command = command_of(manifests.load(manifest_path), manifest_path.parent, "overwrite=true")
    return f"rm {shlex.quote(str(manifest_path))} && {command}"


def check_contents(documents: Documents, findings: Findings) -> None:
    stream = documents.stream
    if stream.pairs:
        indexes = [path for path in stream.files if path.suffix == ".idx"]
        problems = [f"{path} {p}" for path, p in zip(indexes, map(index_problem, stream.pairs), strict=True) if p]
        findings.add("index", problems)
        if problems:
            return
    if len(dtypes := {piece.dtype.name for piece in stream.pieces}) > 1:
        findings.problems.append(f"{stream.path} mixes {' and '.join(sorted(dtypes))}")
    if stream.kind.holds_tokens:
        _check_ids(documents, findings)
    if stream.packing:
        _check_rows(stream, findings)
    if stream.mask is not None:
        is_binary = all(block.max() <= 1 for block in stream.stored[1].blocks())
        findings.add("mask", [] if is_binary else [f"the mask of {stream.path} holds more than 0 and 1"])
    if stream.entry:
        _check_counts(documents, findings)
    else:
        findings.unchecked.append(f"checksums, counts and sources: {stream.path} has no manifest")
    if stream.kind.holds_tokens:
        _check_separators(documents, findings)


def _check_rows(stream: Stream, findings: Findings) -> None:
    assert stream.packing
    sizes = np.zeros(stream.packing.rows, np.uint32)
    for pieces in stream.pieces_by_row.rows.blocks():
        np.add.at(sizes, pieces["row"], pieces["length"])
    is_right = 0 < sizes.min() <= sizes.max() <= stream.packing.length and sizes.sum() == len(stream.tokens)
    findings.add("packed rows", [] if is_right else [f"the rows of {stream.path} do not hold its documents"])


def _check_ids(documents: Documents, findings: Findings) -> None:
    largest = documents.facts.max_id if documents.facts else None
    problems = []
    for path, piece in zip(documents.stream.token_files, documents.stream.pieces, strict=True):
        for block in piece.blocks():
            low, high = int(block.min()), int(block.max())
            if low < 0 or (largest is not None and high > largest):
                problems.append(f"{path} holds the id {low if low < 0 else high}, which is outside the vocabulary")
                break
    for problem in problems:
        _unless_own(documents, findings, problem)
    findings.passed += [] if problems else ["no negative id" if largest is None else f"ids from 0 to at most {largest}"]
    if largest is None:
        findings.unchecked.append("the largest id: give tokenizer.path")


def _check_counts(documents: Documents, findings: Findings) -> None:
    assert documents.stream.entry
    counts, sources = documents.stream.entry.counts, documents.origins
    rows_seen, by_source = 0, np.zeros(len(sources), np.int64)
    for rows in documents.rows():
        rows_seen += len(rows)
        np.add.at(by_source, rows["source"], rows["length"].astype(np.int64))
    balances = {
        "records read, and written or dropped": counts.read + counts.repeated
        == counts.written + sum(counts.dropped.values()),
        "documents and table rows": counts.written == rows_seen,
        "tokens and the files' contents": counts.tokens == len(documents.stream.tokens) == by_source.sum(),
        "tokens by source": [source.tokens for source in sources] == by_source.tolist(),
    }
    if unbalanced := [name for name, holds in balances.items() if not holds]:
        raise UserError(f"{documents.stream.manifest_path} does not balance: {'; '.join(unbalanced)}")
    findings.passed.append("counts")


def _check_separators(documents: Documents, findings: Findings) -> None:
    stream, eos = documents.stream, documents.eos_id
    markers = documents.markers or (None if eos is None else MarkerIds([], [eos]))
    if not markers:
        findings.unchecked.append("separators: give tokenizer.eos_id")
        return
    if any(pair.layout == "retmmap" for pair in stream.pairs):
        findings.unchecked.append("separators outside the sample: retmmap pads after them")
        return
    before, after = markers.before, markers.after
    for rows, ids, ends in windows(documents.rows(), stream.tokens):
        is_plain = (rows["length"] > 0) & ~documents.is_chat[rows["source"]]
        rows, ends = rows[is_plain], ends[is_plain]
        is_marked = rows["length"] >= len(before) + len(after)
        for places, marker in [(ends - rows["length"], before), (ends - len(after), after)]:
            for step, token in enumerate(marker):
                is_marked &= ids.take(places + step, mode="clip") == token
        if not is_marked.all():
            start = rows["start"][~is_marked][0]
            _unless_own(
                documents, findings, f"{stream.path}: the document at token {start} lacks its markers {markers}"
            )
            return
    findings.passed.append("separators")


def _unless_own(documents: Documents, findings: Findings, problem: str) -> None:
    if any(recipe.own_encoding is not False for recipe in documents.recipes):
        findings.unchecked.append(f"whether the script's own encoding meant this: {problem}")
    else:
        findings.problems.append(problem)
