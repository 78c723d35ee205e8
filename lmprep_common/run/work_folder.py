"""The hidden folder inside `output_dir` that holds a job's unfinished work.

job.json    the job as it was described at its first start
parts/      finished batches and the ledgers that list them (ledger.py), and stages' results (stage.py)
claims/     who does which task (claims.py)
draft-*/    a layout that is being made (layout.py)
plan/NAME/  the committed layout, and the files that are assembled from it (copy_plan.py)
owned/      manifests that list files in `output_dir` which this job may remove (publisher.py)

Beside it lies a hidden folder for the job's status (status_records.py).
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lmprep_common import UserError
from lmprep_common.identity.same_job import WORK_VERSION
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.files import save
from lmprep_common.storage.manifest import Manifest

PARTS = "parts"
CLAIMS = "claims"
PLAN = "plan"
OWNED = "owned"
DRAFT_PREFIX = "draft-"
STAGE_SUFFIX = ".stage"
STATUS_FOLDER = "lmprep-status"
_START = "job.json"
_BOOKKEEPING = re.compile(
    rf"\.(?:(?P<hidden>.+)\.)?(?:{manifests.WORK_FOLDER}\w+|{STATUS_FOLDER})"
    rf"|(?:(?P<visible>[^.].*)\.)?{re.escape(manifests.MANIFEST)}"
)


class JobStart(NamedTuple):
    """What was recorded when a job first started."""

    job: Manifest
    work_version: int | None
    batch_bytes: int | None  # None if the job reads no text


def record_start(work: Path, job: Manifest, batch_bytes: int | None) -> None:
    details = {"work_version": WORK_VERSION, "batch_bytes": batch_bytes}
    save(work / _START, manifests.encode(vars(job) | details))


def read_start(work: Path) -> JobStart | None:
    """None if the record is lost or damaged."""
    try:
        content = (work / _START).read_bytes()
        job = manifests.decode(content, work)
    except (FileNotFoundError, UserError):
        return None
    details = json.loads(content)
    batch_bytes = details.get("batch_bytes")
    return JobStart(job, details.get("work_version"), batch_bytes if isinstance(batch_bytes, int) else None)


def hidden_name(prefix: str, name: str) -> str:
    """Returns the name in `output_dir` of a hidden folder of the job with this prefix."""
    return "." + manifests.prefixed(prefix, name)


def prefix_of(name: str) -> str | None:
    """Returns the prefix of the job whose manifest, work folder or status folder has this name, if it is one."""
    found = _BOOKKEEPING.fullmatch(name)
    if not found:
        return None
    return found["hidden"] or found["visible"] or ""


def has_batches(work: Path) -> bool:
    """Tells whether any work has been stored."""
    return any(work.glob(f"{PARTS}/*.ledger")) or any(work.glob(f"{PARTS}/*{STAGE_SUFFIX}"))


def has_plan(work: Path) -> bool:
    return any(work.glob(f"{PLAN}/*"))


def current_plan(work: Path) -> Path | None:
    """The folder of the committed layout, as the file server has it now."""
    names = fresh_listing(work / PLAN)
    return work / PLAN / names[0] if names else None


def fresh_listing(folder: Path) -> list[str]:
    """The names in a folder. It is touched first, since NFS may answer from its cache until this node changes it."""
    with suppress(OSError):
        os.utime(folder)
    return os.listdir(folder)
