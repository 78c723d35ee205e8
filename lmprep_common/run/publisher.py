"""Puts a job's files in place, by rename, and the manifest last.

Two tasks may do this at once, or one may wake up hours late. Each step is therefore a rename out of or into the
plan's own folder, which the file server refuses once that step is over, whatever the task's node has cached.
"""

import secrets
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.messages import some_of
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.layout import CopyPlan
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.files import CorruptDataError, combined, save, sync_folder


def publish(plan: CopyPlan, piece_checksums: np.ndarray, output: OutputFolder) -> None:
    ranges = defaultdict(list)
    for rows, checksums in ((plan.checks, plan.checks["crc"]), (plan.pieces, piece_checksums)):
        for (number, offset, size), crc in zip(
            rows[["file", "offset", "size"]].tolist(), checksums.tolist(), strict=True
        ):
            ranges[number].append((offset, size, crc))
    staged, manifest = {}, plan.manifest
    manifest.outputs = []
    for number, file in sorted(enumerate(plan.files), key=lambda pair: pair[1].name or ""):
        if file.name:
            crc = combined((size, crc) for _, size, crc in sorted(ranges[number]))
            manifest.outputs.append(manifests.Output(file.name, file.size, f"{crc:08x}"))
            staged[file.name] = output.work / file.path
            if staged[file.name].exists() and staged[file.name].stat().st_size != file.size:
                raise CorruptDataError(f"{staged[file.name]} has the wrong size.")
    if all(path.exists() for path in staged.values()):
        _remove_old_output(plan, output)
    elif (plan.folder / "old").exists():  # so none can have been put in place yet
        raise CorruptDataError(f"A file is missing from {plan.folder}.")
    for name, path in staged.items():
        (output.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # it is there already, as the next lines check
            path.rename(output.folder / name)
    for name, expected in zip(staged, manifest.outputs, strict=True):
        with (output.folder / name).open("rb") as placed:  # unlike stat, opening makes NFS ask the server
            if placed.seek(0, 2) != expected.size:
                raise CorruptDataError(f"{output.folder / name} has the wrong size.")
    for folder in {output.folder / parent for name in staged for parent in Path(name).parents}:
        sync_folder(folder)
    save(output.manifest_path, manifests.encode(manifest), through=plan.folder)
    sync_folder(output.folder)


def _remove_old_output(plan: CopyPlan, output: OutputFolder) -> None:
    """It goes first, manifest and all, so that its files never stand among the new ones."""
    fence, names = plan.folder / "old", {file.name for file in plan.manifest.outputs}
    output.check()
    owned: set[str] = set()
    for path in [output.manifest_path, *output.work.glob("owned/*.json")]:
        with suppress(UserError, FileNotFoundError):  # someone else's manifest.json lists nothing of ours
            owned.update(file.name for file in manifests.load(path).outputs)
    owned = {name for name in owned if not Path(name).is_absolute() and ".." not in Path(name).parts}
    if strays := [name for name in output.trainers_files() if name not in owned and name not in names]:
        raise UserError(
            f"{output.folder} holds {some_of(strays)}, which a trainer would read with this job's files. No manifest "
            "lists them, so move or remove them yourself. The work is kept, and the same command then finishes."
        )
    present = sorted(name for name in owned | names if (output.folder / name).is_file())
    if not output.overwrite and (foreign := [name for name in present if name not in owned]):
        raise output.without_manifest(foreign)
    if not fence.exists():
        if present or output.manifest_path.exists():
            raise CorruptDataError(f"{fence} is missing.")
    elif output.manifest_path.exists():  # kept, since it says which files are still to be removed
        with suppress(FileNotFoundError):
            save(output.work / "owned" / f"{secrets.token_hex(8)}.json", output.manifest_path.read_bytes())
    save(output.work / "owned" / f"{plan.folder.name}.json", manifests.encode(plan.manifest))
    for path in [output.manifest_path, *(output.folder / name for name in present)]:
        with suppress(FileNotFoundError):
            path.rename(fence / secrets.token_hex(8))
    for _ in range(100):  # a fellow task may still be moving files in
        shutil.rmtree(fence, ignore_errors=True)
        if not fence.exists():
            return
    raise CorruptDataError(f"{fence} cannot be removed.")
