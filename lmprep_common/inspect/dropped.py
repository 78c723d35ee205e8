"""The documents that a job, and the jobs before it, left out."""

import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import numpy as np

from lmprep_common.inspect.drop_table import drops_in, with_reason
from lmprep_common.inspect.filtered import Place, place_of
from lmprep_common.inspect.frames import barred, one_line
from lmprep_common.inspect.source_texts import SourceTexts
from lmprep_common.reading.batches import BadRecord
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.kept_table import DUPLICATE
from lmprep_common.storage.manifest import JobKind, Upstream
from lmprep_common.tokens.document_set import DocumentSet
from lmprep_common.tokens.own_set import OwnSet

_SHOWN_CHARACTERS = 200  # of a text, in a terminal
_TEXTS_IN_MEMORY = 64 << 20  # bytes


class DroppedDocument(Place):
    """This is printed as JSON, and docs/tools.md describes its keys."""

    output: str
    reason: str
    detail: str
    kept: NotRequired[Place]  # the copy that stayed, for a duplicate
    similarity: NotRequired[float]
    text: NotRequired[str | None]  # None if it cannot be read back


class Note(TypedDict):
    """What is known of drops that are not listed one by one."""

    output: str
    note: str
    dropped: dict[str, int]


def drops_of(
    job: DocumentSet | Upstream, reasons: Collection[str] | None, texts: SourceTexts | None
) -> Iterator[DroppedDocument | Note]:
    """Yields what one job dropped: only for `reasons` if they are given, and with each text if `texts` is."""
    if isinstance(job, Upstream):
        counts = _among(job.total().dropped, reasons)
        if counts:
            yield Note(output=job.manifest, note="this earlier output has been moved or replaced", dropped=counts)
        return
    if not isinstance(job, OwnSet):
        yield Note(output=job.path, note="it has no manifest of its own, so nothing is known of its drops", dropped={})
        return
    if job.manifest.kind is JobKind.EXPORT and not job.manifest.lineage:
        note = f"it has no record of earlier jobs. Inspect its input, in {job.manifest.input_root}"
        yield Note(output=job.path, note=note, dropped={})
    if job.info.dropped_table:
        yield from _listed(job, reasons, texts)
    else:
        yield from _counted_only(job, reasons)


def reasons_of(job: DocumentSet | Upstream) -> set[str]:
    """Gives the reasons for which one job dropped anything."""
    counts = job.total() if isinstance(job, Upstream) else job.info.counts
    return set(counts.dropped)


def as_text(record: DroppedDocument | Note) -> str:
    """Gives a line for a terminal and, below it, the start of the document's text."""
    if "note" in record:
        return one_line(_note_as_text(cast(Note, record)))
    text = record.get("text")
    if not text:
        return heading_of(record)
    return f"{heading_of(record)}\n{barred(shortened(' '.join(text.split()), _SHOWN_CHARACTERS))}"


def heading_of(document: DroppedDocument) -> str:
    """Says in one line which document was dropped, and why."""
    clauses = [document["origin"], document["reason"], document["detail"]]
    if "kept" in document:
        similarity = f" (similarity {document['similarity']:.3f})" if document["reason"] != DUPLICATE else ""
        clauses.append(f"kept {document['kept']['origin']}{similarity}")
    return one_line(": ".join(filter(None, clauses)))


def shortened(text: str, most: int) -> str:
    if len(text) > most:
        return text[:most] + " [...]"
    return text


def documents_of(
    document_set: OwnSet, rows: np.ndarray, texts: SourceTexts | None, max_bytes: float = math.inf
) -> Iterator[DroppedDocument]:
    """Describes a block of DROP. At most `max_bytes` of each source are read for the texts."""
    if texts is None:
        yield from (_described(document_set, row) for row in rows)
        return
    lines: dict[int, list[int]] = defaultdict(list)
    for source, line in zip(rows["source"].tolist(), rows["line"].tolist(), strict=True):
        lines[source].append(line)
    # An export's rows are in no order, so the texts are gathered file by file. They may not fit in memory.
    with tempfile.SpooledTemporaryFile(_TEXTS_IN_MEMORY) as spool:
        offsets = {}
        for number, wanted in lines.items():
            source = document_set.info.sources[number]
            if source.recipe is None:
                continue
            for line, text in texts.read(source, document_set.recipes[source.recipe], wanted, max_bytes):
                offsets[number, line] = spool.tell()
                found = {"text": "", "detail": text.detail} if isinstance(text, BadRecord) else {"text": text}
                spool.write(json.dumps(found).encode() + b"\n")
        for row in rows:
            document = _described(document_set, row)
            document["text"] = None
            offset = offsets.get((int(row["source"]), document["line"]))
            if offset is not None:
                spool.seek(offset)
                document.update(json.loads(spool.readline()))
            yield document


def _listed(
    document_set: OwnSet, reasons: Collection[str] | None, texts: SourceTexts | None
) -> Iterator[DroppedDocument | Note]:
    for rows in drops_in(document_set):
        if reasons is not None:
            rows = with_reason(document_set, rows, reasons)
        yield from documents_of(document_set, rows, texts)
    if reasons is None:
        for log in _bad_record_logs(document_set):
            yield Note(output=document_set.path, note=f"{log} says what is wrong with each bad record", dropped={})


def _counted_only(document_set: OwnSet, reasons: Collection[str] | None) -> Iterator[DroppedDocument | Note]:
    """Yields what is known of an output without a table of drops: its counts, and the log of its bad records."""
    counts = _among(document_set.info.counts.dropped, reasons)
    if not counts:
        return
    if document_set.manifest.kind is JobKind.EXPORT:
        yield Note(output=document_set.path, note="this export only counted them", dropped=counts)
    else:
        yield Note(output=document_set.path, note="this output lists only bad records", dropped=counts)
    for log in _bad_record_logs(document_set):
        with log.open("rb") as lines:
            for bad in map(json.loads, lines):
                if bad["reason"] not in counts:
                    continue
                file = f"{bad['file']} ({bad['member']})" if "member" in bad else bad["file"]
                yield DroppedDocument(
                    output=document_set.path,
                    file=bad["file"],
                    line=bad["line"],
                    origin=f"{file}, line {bad['line']}",
                    reason=bad["reason"],
                    detail=bad["detail"],
                )


def _bad_record_logs(document_set: OwnSet) -> list[Path]:
    names = [output.name for output in document_set.manifest.outputs]
    return [document_set.folder / name for name in names if name.endswith(manifests.BAD_RECORDS)]


def _described(document_set: OwnSet, row: np.void) -> DroppedDocument:
    reason, detail = document_set.info.causes[row["cause"]]
    place = place_of(document_set, int(row["source"]), int(row["line"]))
    document = DroppedDocument(output=document_set.path, **place, reason=reason, detail=detail)
    similarity = float(row["similarity"])
    if not math.isnan(similarity):
        document["kept"] = place_of(document_set, int(row["kept_source"]), int(row["kept_line"]))
        document["similarity"] = round(similarity, 4)
    return document


def _among(counts: dict[str, int], reasons: Collection[str] | None) -> dict[str, int]:
    return {reason: count for reason, count in counts.items() if reasons is None or reason in reasons}


def _note_as_text(note: Note) -> str:
    subject = note["output"]
    if note["dropped"]:
        subject += " dropped " + "; ".join(f"{count:,} {reason}" for reason, count in note["dropped"].items())
    return f"note: {subject}: {note['note']}."
