"""What an output holds and how a trainer takes it; or, of an unfinished job, what is missing."""

import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common.formats import manifest as manifests
from lmprep_common.running.parts import Parts, complete_segments
from lmprep_common.scripts.tools.documents import Documents
from lmprep_common.words import some_of


def of_finished(documents: Documents) -> dict[str, Any]:
    stream, counts = documents.stream, documents.entry.get("counts", {})
    return {
        "path": stream.path,
        "state": "finished" if stream.manifest else "unknown: it has no manifest",
        "format": stream.pairs[0].layout + " megatron" if stream.pairs else stream.format,
        "files": len(stream.files),
        "documents": documents.count if documents.has_boundaries else None,
        "bytes" if stream.format == "text" else "tokens": len(stream.tokens),
        "dtype": stream.tokens.dtype.name,
        "tokenizer": (documents.tokenizer_facts or {}).get("name"),
        "markers": documents.entry.get("markers"),
        "read": counts.get("read"),
        "dropped": counts.get("dropped"),
        "trainer": _trainer_line(documents),
    }


def of_unfinished(work: Path) -> dict[str, Any]:
    job = manifests.load(work / "job.json")
    facts: dict[str, Any] = {"path": str(work.parent), "state": "unfinished"}
    if segments := job.get("segments"):  # an export has none
        entries = Parts(work / "parts", len(job["keys"])).committed()
        is_whole = np.logical_and.reduceat(complete_segments(entries, segments[-1]), segments[:-1])
        size = sum(file["size"] for file in job["inputs"])
        share = 1 if is_whole.all() else min(0.999, int(entries["stored_bytes"].sum()) / max(1, size))
        facts["done"] = f"{share:.1%} of the input; {is_whole.sum():,} of {len(is_whole):,} files whole"
        facts["missing"] = [file["name"] for file, whole in zip(job["inputs"], is_whole, strict=True) if not whole]
    facts["missing"] = facts.get("missing") or ["the assembly of the output files"]
    # The command may be one rank's. Without its rank, it does whatever is left.
    words = [word for word in shlex.split(job["command"]) if not word.startswith("rank=")]
    words += ["rank=null"] * any(word.startswith(("--rank", "--world_size")) for word in words)
    return facts | {"finish": f"cd {shlex.quote(job['working_directory'])} && {shlex.join(words)}"}


def as_text(facts: dict[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        if name == "markers":
            return f"{value['before']} before and {value['after']} after each document"
        if name == "dropped":
            return "; ".join(f"{count:,} {reason}" for reason, count in value.items()) or "none"
        return some_of(value) if isinstance(value, list) else f"{value:,}" if isinstance(value, int) else value

    return "\n".join(f"{name:<11}{shown(name, value)}" for name, value in facts.items() if value is not None)


def _trainer_line(documents: Documents) -> str:
    stream = documents.stream
    folder = str(stream.files[0].parent)
    if stream.pairs:
        prefixes = [str(path.with_suffix("")) for path in stream.files if path.suffix == ".idx"]
        if (layout := stream.pairs[0].layout) == "mmap":
            return shlex.join(["--data-path", *prefixes])
        return shlex.join([f"model.data.data_impl={layout}", f"model.data.data_prefix={json.dumps(prefixes)}"])
    if stream.format == "llmc":
        return shlex.join(["-j" if stream.path.endswith("_val") else "-i", f"{stream.path}_*.bin"])
    if stream.format == "nanogpt":
        return shlex.quote(f"--dataset={folder}")
    if stream.format == "npy":
        return f"TokenDataset({stream.path!r}, sequence_length=2048)"
    if stream.format == "hdf5":
        return f"data_dir: {json.dumps(folder, ensure_ascii=False)}"
    return f"metadata_files: {json.dumps(f'{folder}/metadata.list', ensure_ascii=False)}"
