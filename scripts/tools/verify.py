"""Checks token files against their manifest and against themselves."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats import manifest as manifests
from lmprep_common.scripts.tools.documents import Documents, index_problem, windows


@dataclass
class Findings:
    passed: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def add(self, check: str, problems: list[str]) -> None:
        self.problems += problems
        self.passed += [] if problems else [check]


def check_files(manifest_path: Path, findings: Findings) -> None:
    manifest, folder = manifests.load(manifest_path), manifest_path.parent
    problems = manifests.missing_or_resized(manifest, folder) + manifests.with_wrong_checksum(manifest, folder)
    findings.add(f"sizes and checksums of {len(manifest['outputs']):,} files", problems)
    listed = {folder / output["name"] for output in manifest["outputs"]}
    strays = {path for place in {p.parent for p in listed if p.suffix == ".h5"} for path in place.glob("*.h5")}
    findings.problems += [f"{path} is not of this job, but a trainer would read it" for path in sorted(strays - listed)]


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
    if stream.format != "text":
        _check_ids(documents, findings)
    if documents.entry:
        _check_counts(documents, findings)
    else:
        findings.unchecked.append(f"checksums, counts and sources: {stream.path} has no manifest")
    if stream.format != "text":
        _check_separators(documents, findings)


def _check_ids(documents: Documents, findings: Findings) -> None:
    largest = (documents.tokenizer_facts or {}).get("max_id")
    files = [path for path in documents.stream.files if path.suffix != ".idx"]
    problems = []
    for path, piece in zip(files, documents.stream.pieces, strict=True):
        for block in piece.blocks():
            low, high = int(block.min()), int(block.max())
            if low < 0 or (largest is not None and high > largest):
                problems.append(f"{path} holds the id {low if low < 0 else high}, which is outside the vocabulary")
                break
    findings.add("no negative id" if largest is None else f"ids from 0 to at most {largest}", problems)
    if largest is None:
        findings.unchecked.append("the largest id: give tokenizer.path")


def _check_counts(documents: Documents, findings: Findings) -> None:
    counts, sources = documents.entry["counts"], documents.sources
    rows_seen, by_source = 0, np.zeros(len(sources), np.int64)
    for rows in documents.rows():
        rows_seen += len(rows)
        np.add.at(by_source, rows["source"], rows["length"].astype(np.int64))
    balances = {
        "records read, and written or dropped": counts["read"] == counts["written"] + sum(counts["dropped"].values()),
        "documents and table rows": counts["written"] == rows_seen,
        "tokens and the files' contents": counts["tokens"] == len(documents.stream.tokens) == by_source.sum(),
        "tokens by source": [source["tokens"] for source in sources] == by_source.tolist(),
    }
    if unbalanced := [name for name, holds in balances.items() if not holds]:
        raise UserError(f"{documents.stream.manifest_path} does not balance: {'; '.join(unbalanced)}")
    findings.passed.append("counts")


def _check_separators(documents: Documents, findings: Findings) -> None:
    stream, eos = documents.stream, documents.eos_id
    markers = documents.entry.get("markers") or (None if eos is None else {"before": [], "after": [eos]})
    if not markers:
        findings.unchecked.append("separators: give tokenizer.eos_id")
        return
    if any(pair.layout == "retmmap" for pair in stream.pairs):
        findings.unchecked.append("separators outside the sample: retmmap pads after them")
        return
    before, after = markers["before"], markers["after"]
    for rows, ids, ends in windows(documents.rows(), stream.tokens):
        rows, ends = rows[rows["length"] > 0], ends[rows["length"] > 0]
        is_marked = rows["length"] >= len(before) + len(after)
        for places, marker in [(ends - rows["length"], before), (ends - len(after), after)]:
            for step, token in enumerate(marker):
                is_marked &= ids.take(places + step, mode="clip") == token
        if not is_marked.all():
            start = rows["start"][~is_marked][0]
            findings.problems.append(f"{stream.path}: the document at token {start} lacks its markers {markers}")
            return
    findings.passed.append("separators")
