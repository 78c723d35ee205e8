"""What an output holds and how a trainer takes it; or, of an unfinished job, what is missing."""

import os
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from lmprep_common import UserError
from lmprep_common.messages import some_of
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.inputs import InputFile
from lmprep_common.run.folder import read_start
from lmprep_common.run.ledger import Parts, complete_segments
from lmprep_common.run.summary import lineage_lines, mix_lines, packing_lines
from lmprep_common.run.work_plan import WorkPlan
from lmprep_common.storage.manifest import Manifest, MarkerIds, Packing, Share, Upstream, missing_or_resized
from lmprep_common.tokens.documents import Documents


def of_finished(documents: Documents) -> dict[str, Any]:
    stream, entry = documents.stream, documents.stream.entry
    mix, lineage = (stream.manifest.mix, stream.manifest.lineage) if stream.manifest else ([], [])
    if stream.manifest and entry:
        of_rows = [entry.packing.table, entry.packing.places] if entry.packing else []
        tables = filter(None, [entry.table, entry.dropped_table, *of_rows])
        if problems := missing_or_resized(stream.manifest, stream.folder, [stream.folder / name for name in tables]):
            raise UserError(f"The output is damaged: {problems[0]}. action=verify names the command that repairs it.")
    return {
        "path": stream.path,
        "state": "finished" if stream.manifest else "unknown: it has no manifest",
        "format": stream.pairs[0].layout + " megatron" if stream.pairs else stream.format,
        "files": len(stream.files),
        "documents": documents.count if documents.has_boundaries else None,
        "tokens" if stream.kind.holds_tokens else "bytes": len(stream.tokens),
        "dtype": stream.tokens.dtype.name,
        "tokenizer": documents.facts and documents.facts.name,
        "markers": documents.markers and vars(documents.markers),
        "read": entry and entry.counts.read,
        "dropped": entry and entry.counts.dropped,
        "packing": stream.packing and vars(stream.packing),
        "mix": [vars(share) | {"asked_share": share.weight / sum(s.weight for s in mix)} for share in mix] or None,
        "lineage": list(map(_of_upstream, lineage)) or None,
        "trainer": stream.kind.trainer_line(stream.files, stream.path),
    }


def _of_upstream(job: Upstream) -> dict[str, Any]:
    total = job.total()
    return asdict(job) | {"documents": total.written, "tokens": total.tokens, "dropped": total.dropped}


def of_unfinished(work: Path) -> dict[str, Any]:
    facts: dict[str, Any] = {"path": str(work.parent), "state": "unfinished"}
    if not (started := read_start(work)):
        return facts | {"missing": ["the record of the job"], "finish": "the command that started it"}
    job, details = started
    if details.get("batch_bytes") and not any(work.glob("plan/*")):  # an export has no batches
        entries = Parts.of_any_job(work / "parts", details["batch_bytes"])
        files = [InputFile(file.name, file.size, file.mtime_ns, file.format or "") for file in job.inputs]
        segments = WorkPlan(files, ReadOptions(0, details["batch_bytes"])).first_segments
        is_whole = np.logical_and.reduceat(complete_segments(entries, segments[-1]), segments[:-1])
        size = sum(file.size for file in job.inputs)
        share = 1 if is_whole.all() else min(0.999, int(entries["stored_bytes"].sum()) / max(1, size))
        facts["done"] = f"{share:.1%} of the input; {is_whole.sum():,} of {len(is_whole):,} files whole"
        facts["missing"] = [file.name for file, whole in zip(job.inputs, is_whole, strict=True) if not whole]
    facts["missing"] = facts.get("missing") or ["the assembly of the output files"]
    return facts | {"finish": command_of(job, work.parent)}


def command_of(job: Manifest, folder: Path, *more: str) -> str:
    """What does all of the job in `folder`, from anywhere. The stored command may be one rank's."""
    if not job.command:
        return " with ".join(["the call of lm.run that started it", *more])
    words = [word for word in shlex.split(job.command) if not word.startswith("rank=")]
    words += ["rank=null"] * any(word.startswith(("--rank", "--world_size")) for word in words)
    if not {"-m", "--multirun", "cluster=slurm"} & set(words):  # it may have moved; a sweep names its own folders
        words.append(f"output_dir={os.path.abspath(folder)}")
    return f"cd {shlex.quote(job.working_directory)} && {shlex.join([*words, *more])}"


def as_text(facts: dict[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        if name == "markers":
            return str(MarkerIds(**value))
        if name == "dropped":
            return "; ".join(f"{count:,} {reason}" for reason, count in value.items()) or "none"
        return some_of(value) if isinstance(value, list) else f"{value:,}" if isinstance(value, int) else value

    plain = {
        name: value for name, value in facts.items() if value is not None and name not in ("packing", "mix", "lineage")
    }
    lines = [f"{name:<11}{shown(name, value)}" for name, value in plain.items()]
    lines += packing_lines(msgspec.convert(facts.get("packing"), Packing | None))
    lines += mix_lines(msgspec.convert(facts.get("mix") or [], list[Share]))
    return "\n".join(lines + lineage_lines(msgspec.convert(facts.get("lineage") or [], list[Upstream]), 20))
