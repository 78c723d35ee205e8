"""From all the finished batches to the output: the counts, the script's files and the list of bad records."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats import manifest as manifests
from lmprep_common.formats.disk_array import OutputFile
from lmprep_common.formats.manifest import Manifest, prefixed
from lmprep_common.reading.records import SourceDigest
from lmprep_common.running.assembly import Assembly
from lmprep_common.running.job import Job
from lmprep_common.running.parts import Parts, corpus_of


class NoTokens(UserError):
    pass


def write_results(job: Job, parts: Parts, entries: np.ndarray, assembly: Assembly) -> Manifest:
    # A resumed assembly must use the same copy of a batch that was done twice, in case a script's filter is random.
    if (chosen := assembly.folder / "entries").exists():
        earlier = np.frombuffer(chosen.read_bytes(), parts.entry_type)
        entries = earlier if np.isin(earlier["part"], entries["part"]).all() else entries
    else:
        assembly.save(chosen.name, entries.tobytes())

    keys = job.reading.keys
    tallies = _tally(job, parts, entries)
    has_bad_records = any(tally["counts"]["bad_records"] for tally in tallies)
    for key, tally in zip(keys, tallies, strict=True):
        if not tally["counts"]["tokens"]:
            drops = "".join(f", {count:,} dropped: {reason}" for reason, count in tally["counts"]["dropped"].items())
            example = (
                f" The first bad record: {next(_bad_records(job, parts, entries)).decode()}" if has_bad_records else ""
            )
            raise NoTokens(
                f"The job gave no tokens for {key!r}: {tally['counts']['read']:,} records read{drops}.{example}"
            )
    if has_bad_records and not job.reading.skip_bad:
        raise UserError("This job skipped bad records earlier. Finish it with on_bad_record=skip.")

    streams = []
    for key, tally in zip(keys, tallies, strict=True):
        corpus = corpus_of(job, key, parts, entries, assembly.scratch)
        table = prefixed(job.prefix, key if len(keys) > 1 else "", manifests.TABLE)
        files = assembly.write_stream(key, job.write(corpus), corpus.documents, table)
        streams.append(files | {"dtype": job.dtype.name, "markers": assembly.output.job["markers"]} | tally)
    if has_bad_records:
        assembly.write(OutputFile(prefixed(job.prefix, manifests.BAD_RECORDS), _bad_records(job, parts, entries)))
    tokenizer = assembly.output.job["tokenizer"]
    if job.tokenizer:
        tokenizer = tokenizer | {"file": assembly.write_tokenizer(job.tokenizer.saved)}
    recipes = [_recipe(job, key, tally["counts"]) for key, tally in zip(keys, tallies, strict=True)]
    return {"tokenizer": tokenizer, "recipes": recipes, "streams": streams}


def _tally(job: Job, parts: Parts, entries: np.ndarray) -> list[dict[str, Any]]:
    """For each key, its counts and its sources."""
    keys = range(len(job.reading.keys))
    counts: list[Counter[str]] = [Counter() for _ in keys]
    dropped: list[Counter[str]] = [Counter() for _ in keys]
    digests = [[SourceDigest() for _ in job.inputs] for _ in keys]
    sources: list[list[dict[str, Any]]] = [
        [{"path": file.path, "format": file.format, "recipe": key, "documents": 0, "tokens": 0} for file in job.inputs]
        for key in keys
    ]
    for entry in entries:
        for key, stream in enumerate(parts.notes(entry)["streams"]):
            counts[key].update(stream["counts"])
            dropped[key].update(stream["dropped"])
            digests[key][entry["input"]].add(stream["digest"], int(entry["lines"]))
            sources[key][entry["input"]]["documents"] += stream["counts"]["written"]
            sources[key][entry["input"]]["tokens"] += stream["counts"]["tokens"]
    return [
        {
            "counts": {**counts[key], "dropped": dict(sorted(dropped[key].items()))},
            "sources": [s | {"digest": f"{d.value:016x}"} for s, d in zip(sources[key], digests[key], strict=True)],
        }
        for key in keys
    ]


def _recipe(job: Job, key: str, counts: dict[str, Any]) -> dict[str, Any]:
    """How a source's text became tokens, as plain data, so that `verify` need not run a script."""
    return {
        "key": key,
        "reading": {
            name: getattr(job.reading, name) for name in ("keys", "join_lists", "strip_lines", "max_record_bytes")
        },
        "ftfy": job.clean.use_ftfy,
        "normalizer": job.clean.normalizer,
        "special_tokens": job.tokenizer and job.tokenizer.special_tokens,
        "edited_by_script": counts["edited_by_script"] > 0,
        **job.recipe,
    }


def _bad_records(job: Job, parts: Parts, entries: np.ndarray) -> Iterator[bytes]:
    """JSON lines. Within an archive's member, lines count from the member's start."""
    current, lines_before = -1, 0
    for entry in entries:
        if entry["input"] != current:
            current, lines_before = int(entry["input"]), 0
        notes = parts.notes(entry)
        for line, reason, detail, document in notes["bad"]:
            line += notes["lines_before"] if notes["member"] else lines_before
            member = {"member": names} if (names := "/".join(filter(None, [notes["member"], document]))) else {}
            record = {"file": job.inputs[current].path, **member, "line": line, "reason": reason, "detail": detail}
            yield json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        lines_before += int(entry["lines"])
