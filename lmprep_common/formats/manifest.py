"""The manifest, and the names of the other bookkeeping files. docs/formats.md describes its contents."""

import json
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lmprep_common import UserError
from lmprep_common.words import megabytes

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
TABLE = "documents.table"
TOKENIZER = "tokenizer.saved"
BAD_RECORDS = "bad_records.log"
WORK_FOLDER = "lmprep-work-"  # hidden, and followed by the job's fingerprint

Manifest = dict[str, Any]


def prefixed(*parts: str) -> str:
    return ".".join(filter(None, parts))


def encode(manifest: Manifest) -> bytes:
    # A file name that is not UTF-8 holds surrogates, which become JSON escapes.
    return json.dumps(manifest, indent=1, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"


def load(path: Path) -> Manifest:
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["lmprep_format"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or is not an lmprep manifest.") from None
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, from a newer lmprep. Upgrade to read it.")
    return manifest


def missing_or_resized(manifest: Manifest, folder: Path, only: Iterable[Path] | None = None) -> list[str]:
    problems = []
    outputs = {folder / output["name"]: output for output in manifest["outputs"]}
    for path in outputs if only is None else only:
        output = outputs[path]
        if not path.is_file():
            problems.append(f"{path} is missing")
        elif (size := path.stat().st_size) != output["size"]:
            problems.append(f"{path} has {size:,} bytes, not {output['size']:,}")
    return problems


def with_wrong_checksum(manifest: Manifest, folder: Path) -> list[str]:
    """Reads every file that has the right size."""

    def problem(output: dict[str, Any]) -> str | None:
        path, checksum = folder / output["name"], 0
        if not path.is_file() or path.stat().st_size != output["size"]:
            return None
        with path.open("rb", buffering=0) as file:
            while data := file.read(1 << 20):
                checksum = zlib.crc32(data, checksum)
        return None if f"{checksum:08x}" == output["crc32"] else f"{path} does not match its checksum"

    with ThreadPoolExecutor(4) as threads:
        return list(filter(None, threads.map(problem, manifest["outputs"])))


def summary(manifest: Manifest, folder: Path) -> str:
    lines = []
    sizes = {output["name"]: output["size"] for output in manifest["outputs"]}
    for stream in manifest["streams"]:
        counts, files = stream["counts"], stream["files"]
        names = ", ".join(files) if len(files) <= 2 else f"{files[0]} ... {files[-1]} ({len(files):,} files)"
        dropped = "".join(f"; {count:,} dropped: {reason}" for reason, count in counts["dropped"].items())
        lines.append(f"  data       {names or 'none'}, {megabytes(sum(sizes[name] for name in files))}")
        lines.append(f"  documents  {counts['read']:,} read, {counts['written']:,} written{dropped}")
        if stream["format"] != "text":
            tokenizer = manifest["tokenizer"]["name"] if manifest["tokenizer"] else "an unknown tokenizer"
            lines.append(f"  tokens     {counts['tokens']:,} as {stream['dtype']}, by {tokenizer}")
        if stream["format"] != "text" and (markers := stream["markers"]):
            lines.append(f"  markers    {markers['before']} before and {markers['after']} after each document")
        if counts.get("unknown_tokens"):
            lines.append(f"  unknown    {counts['unknown_tokens'] / counts['tokens']:.2%} of the tokens")
    return "\n".join([f"  folder     {folder}", *lines])
