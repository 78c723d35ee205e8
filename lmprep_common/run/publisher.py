"""Puts a job's files in place, by rename, and the manifest last.

Two tasks may do this at once, or one may wake up hours late. Each step is therefore a rename out of or into the
plan's own folder, which the file server refuses once that step is over, whatever the task's node has cached.
"""

import os
import secrets
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.formats.registry import remove_trainer_caches
from lmprep_common.messages import some_of
from lmprep_common.run.copy_plan import FENCE, Check, CopyPlan
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.work_folder import OWNED, fresh_listing
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.files import CorruptDataError, combined, remove_tree, save, sync_folder
from lmprep_common.storage.manifest import Manifest, Output

_MOST_REMOVALS = 100


def publish(plan: CopyPlan, written: list[Check], output: OutputFolder) -> None:
    """`written` has the checksums of all that was written after the layout."""
    files = _outputs_of(plan, written)
    plan.manifest.outputs = files
    staged = {file.name: output.work / file.path for file in plan.files if file.name}
    for file in files:
        if staged[file.name].exists() and staged[file.name].stat().st_size != file.size:
            raise CorruptDataError(f"{staged[file.name]} has the wrong size.")

    if all(path.exists() for path in staged.values()):
        _remove_old_output(plan, output)
    elif (plan.folder / FENCE).exists():  # so none can have been put in place yet
        raise CorruptDataError(f"A file is missing from {plan.folder}.")

    _put_in_place(files, staged, output.folder)
    save(output.manifest_path, manifests.encode(plan.manifest), through=plan.folder)
    sync_folder(output.folder)


def has_begun_publishing(plan: CopyPlan, output: OutputFolder) -> bool:
    path = _own_list(plan, output)
    return path.name in fresh_listing(path.parent)


def _own_list(plan: CopyPlan, output: OutputFolder) -> Path:
    """Where the new manifest is kept from before the first old file goes."""
    return output.work / OWNED / f"{plan.folder.name}.json"


def _outputs_of(plan: CopyPlan, written: list[Check]) -> list[Output]:
    """The manifest's list of files. Each checksum is combined from those that were taken from memory."""
    checks = [Check(*row) for row in plan.checks.tolist()]
    by_file = defaultdict(list)
    for check in sorted(checks + written):
        by_file[check.file].append(check)

    outputs = []
    for number, file in enumerate(plan.files):
        if file.name:
            crc = combined((check.size, check.crc) for check in by_file[number])
            size = by_file[number][0].size if file.made_from else file.size
            outputs.append(Output(name=file.name, size=size, crc32=f"{crc:08x}"))
    return sorted(outputs, key=lambda output: output.name)


def _put_in_place(files: list[Output], staged: dict[str, Path], folder: Path) -> None:
    for file in files:
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # it is there already, as the next loop checks
            staged[file.name].rename(folder / file.name)
    parents: set[Path] = set()
    for file in files:
        with (folder / file.name).open("rb") as placed:  # unlike stat, opening makes NFS ask the server
            if placed.seek(0, os.SEEK_END) != file.size:
                raise CorruptDataError(f"{folder / file.name} has the wrong size.")
        parents.update(Path(file.name).parents)
    for parent in parents:
        sync_folder(folder / parent)


def _remove_old_output(plan: CopyPlan, output: OutputFolder) -> None:
    """The old output goes first, manifest and all, so that its files never stand among the new ones."""
    output.check()
    old_files = _files_to_remove(plan, output)
    for manifest in [*_owned_manifests(output), plan.manifest]:
        remove_trainer_caches(manifest, output.folder)
    fence = plan.folder / FENCE
    if not fence.exists():
        if old_files or output.manifest_path.exists():
            raise CorruptDataError(f"{fence} is missing.")
    elif output.manifest_path.exists():
        # A copy of the old manifest is kept, since it says which files are still to be removed.
        with suppress(FileNotFoundError):
            save(output.work / OWNED / f"{secrets.token_hex(8)}.json", output.manifest_path.read_bytes())
    save(_own_list(plan, output), manifests.encode(plan.manifest))
    for path in [output.manifest_path, *old_files]:
        with suppress(FileNotFoundError):
            path.rename(fence / secrets.token_hex(8))
    _remove_emptied_folders(old_files, plan, output.folder)
    for _ in range(_MOST_REMOVALS):  # a fellow task may still be moving files in
        remove_tree(fence)
        if not fence.exists():
            return
    raise CorruptDataError(f"{fence} cannot be removed.")


def _remove_emptied_folders(old_files: list[Path], plan: CopyPlan, folder: Path) -> None:
    """An empty val/ would look like a split. Those that the new files need stay, as a fellow task may be using them."""
    needed = {parent for file in plan.manifest.outputs for parent in Path(file.name).parents}
    emptied = {parent for path in old_files for parent in path.relative_to(folder).parents}
    for name in sorted(emptied - needed, reverse=True):
        with suppress(OSError):  # it holds other files
            (folder / name).rmdir()


def _files_to_remove(plan: CopyPlan, output: OutputFolder) -> list[Path]:
    """The files that lmprep wrote here or is about to write. It refuses others that are in the way."""
    new = {file.name for file in plan.manifest.outputs}
    owned = _owned_names(output)
    strays = [name for name in output.trainers_files() if name not in owned and name not in new]
    if strays:
        raise UserError(
            f"{output.folder} holds {some_of(strays)}, which a trainer would read with this job's files. No manifest "
            "lists them, so move or remove them yourself. The work is kept, and the same command then finishes."
        )
    present = sorted(name for name in owned | new if (output.folder / name).is_file())
    foreign = [name for name in present if name not in owned]
    if foreign and not output.overwrite:
        output.refuse_unlisted(foreign)
    return [output.folder / name for name in present]


def _owned_names(output: OutputFolder) -> set[str]:
    names = {file.name for manifest in _owned_manifests(output) for file in manifest.outputs}
    return {name for name in names if is_inside_folder(name)}


def _owned_manifests(output: OutputFolder) -> list[Manifest]:
    """The folder's manifest, and those of jobs that were stopped while they published."""
    found = []
    for path in [output.manifest_path, *output.work.glob(f"{OWNED}/*.json")]:
        with suppress(UserError, FileNotFoundError):  # someone else's manifest.json lists nothing of ours
            found.append(manifests.load(path))
    return found


def is_inside_folder(name: str) -> bool:
    return not os.path.isabs(name) and ".." not in Path(name).parts
