"""The documents that a job, and the jobs before it, left out."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats import npy
from lmprep_common.messages import printable
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.inputs import InputFile, describe
from lmprep_common.reading.records import Records
from lmprep_common.reading.segments import read_segment, segment_count
from lmprep_common.reading.urls import is_url
from lmprep_common.settings import TokenizerSettings
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.manifest import Manifest, Recipe, Upstream
from lmprep_common.tokens.documents import Documents
from lmprep_common.tokens.finished import Stream, find_streams

Record = dict[str, Any]  # docs/tools.md describes its keys
Stamps = defaultdict[str, set[tuple[int, int]]]  # by path, the size and time that a source had when jobs read it

_MOST_READ_BYTES = 1 << 30  # of all sources together, to find the texts of a few documents


def with_upstream(streams: list[Stream]) -> list[Stream | Upstream]:
    """Each once, oldest first. An earlier job that is no longer where it was stays a description."""
    earlier = {repr(job): job for stream in streams if stream.manifest for job in stream.manifest.lineage}
    opened = [*(each for job in earlier.values() for each in _reopened(job)), *streams]
    return list({each.path if isinstance(each, Stream) else id(each): each for each in opened}.values())


def records_of(job: Stream | Upstream) -> Iterator[Record]:
    if isinstance(job, Upstream):
        for counts in filter(None, (each.dropped for each in job.counts.values())):
            yield _note(job.manifest, "this earlier output has been moved or replaced", counts)
        return
    if not (job.entry and job.manifest):
        yield _note(job.path, "it has no manifest of its own, so nothing is known of its drops", {})
        return
    logs = [job.folder / file.name for file in job.manifest.outputs if file.name.endswith(manifests.BAD_RECORDS)]
    is_export, counts = _is_export(job.manifest), job.entry.counts.dropped
    if is_export and not job.manifest.lineage:
        yield _note(job.path, f"it has no record of earlier jobs. Inspect its input, in {job.manifest.input_root}", {})
    if job.entry.dropped_table:
        documents, output = Documents(job, TokenizerSettings()), {"output": job.path}
        yield from (output | _record(documents, row) for rows in _blocks(job) for row in _as_dicts(rows))
        yield from (_note(job.path, f"{log} says what is wrong with each bad record", {}) for log in logs)
    elif counts:
        why = "this export only counted them" if is_export else "release 0.1 listed only bad records"
        yield _note(job.path, why, counts)
        for log in logs:
            with log.open("rb") as lines:
                for bad in map(json.loads, lines):
                    file = bad["file"] + (f" ({bad['member']})" if "member" in bad else "")
                    yield {"output": job.path, **bad, "origin": f"{file}, line {bad['line']}"}


def as_text(record: Record) -> str:
    if "note" in record:
        counts = "; ".join(f"{count:,} {reason}" for reason, count in record["dropped"].items())
        line = f"note: {record['output']}{counts and f' dropped {counts}'}: {record['note']}."
    else:
        line = ": ".join(filter(None, [record["origin"], record["reason"], record["detail"]]))
    return printable(line).replace("\n", r"\n")


def samples_of(streams: list[Stream], count: int) -> list[Record]:
    """The first documents that each job dropped for each reason, with their `text` where it can be read back."""
    jobs, stamps = [job for job in with_upstream(streams) if isinstance(job, Stream)], Stamps(set)
    for job in jobs:
        if job.entry and job.manifest and not _is_export(job.manifest):
            for source, file in zip(job.entry.sources, job.manifest.inputs, strict=True):
                stamps[source.path].add((file.size, file.mtime_ns))
    jobs = [job for job in jobs if job.entry and job.entry.dropped_table]
    return [record for job in jobs for record in _samples(job, count, stamps, _MOST_READ_BYTES // len(jobs))]


def _samples(stream: Stream, count: int, stamps: Stamps, most_bytes: int) -> list[Record]:
    assert stream.entry
    reasons, of_cause = np.unique([reason for reason, _ in stream.entry.causes], return_inverse=True)
    documents, samples = Documents(stream, TokenizerSettings()), [list[Record]() for _ in reasons]
    wanted: dict[int, dict[int, Record]] = defaultdict(dict)
    for rows in _blocks(stream):
        for number, found in enumerate(samples):
            for row in _as_dicts(rows[of_cause[rows["cause"]] == number][: count - len(found)]):
                found.append(_record(documents, row) | {"text": None})
                wanted[row["source"]][row["line"]] = found[-1]
    for number, records in wanted.items():
        with suppress(OSError, UserError):
            source = documents.origins[number]
            if source.recipe is not None and not is_url(source.path):
                file = describe(source.path, source.format)
                if stamps[source.path] == {(file.size, file.mtime_ns)}:
                    _read_back(file, documents.recipes[source.recipe], records, most_bytes // len(wanted))
    return [record for found in samples for record in found]


def _is_export(manifest: Manifest) -> bool:
    """Or a mix. Those of release 0.1 have no lineage."""
    return bool(manifest.lineage) or "val_fraction" in manifest.settings


def _reopened(job: Upstream) -> list[Any]:
    with suppress(OSError, UserError):
        streams = find_streams(job.manifest)
        if (now := streams[0].manifest) and (now.settings, now.tracked) == (job.settings, job.tracked):
            return streams if {each.name: each.counts for each in now.streams} == job.counts else [job]
    return [job]


def _blocks(stream: Stream) -> Iterator[np.ndarray]:
    assert stream.manifest and stream.entry and stream.entry.dropped_table
    path = stream.folder / stream.entry.dropped_table
    files = [file for file in stream.manifest.outputs if file.name == stream.entry.dropped_table]
    problems = manifests.missing_or_resized(stream.manifest, stream.folder, [path])
    if problems := problems or manifests.with_wrong_checksum(files, stream.folder):
        raise UserError(f"The output is damaged: {problems[0]}.")
    return npy.read(path).blocks()


def _as_dicts(rows: np.ndarray) -> Iterator[dict[str, int]]:
    return (dict(zip(rows.dtype.names or (), row.item(), strict=True)) for row in rows)


def _record(documents: Documents, row: dict[str, int]) -> Record:
    assert documents.stream.entry
    reason, detail = documents.stream.entry.causes[row["cause"]]
    place = {"file": documents.origins[row["source"]].path, "line": row["line"], "origin": documents.origin(row)}
    return place | {"reason": reason, "detail": detail}


def _note(output: str, note: str, dropped: dict[str, int]) -> Record:
    return {"output": output, "note": note, "dropped": dropped}


def _read_back(file: InputFile, recipe: Recipe, records: dict[int, Record], most_bytes: int) -> None:
    options, lines_before = ReadOptions(batch_bytes=2 << 20, skip_bad=True, **recipe.reading), 0
    for segment in range(segment_count(file, options.batch_bytes)):
        for batch in read_segment(file, segment, options):
            found = (parsed := Records(batch, file.path, options)).select(recipe.key)
            lines = np.asarray(found.lines, np.int64) + lines_before
            for n in np.flatnonzero(np.isin(lines, list(records))):
                records[lines[n]]["text"] = found.texts[n]
            for line, bad in found.bad:
                records.get(lines_before + line, {}).update(text="", detail=bad.detail)
            lines_before, most_bytes = lines_before + parsed.line_count, most_bytes - batch.size
            if lines_before >= max(records) or most_bytes < 0:
                return
