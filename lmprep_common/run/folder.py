"""A job's claim on its output folder: is it finished, is another job in the way, where does unfinished work go.

The work folder is named after the job's fingerprint. Folders appear and vanish by rename, so any number of ranks
may do all of this at once.
"""

import glob
import json
import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from lmprep_common import UserError, older_rules
from lmprep_common.identity import same_job as identity
from lmprep_common.identity.inputs import input_changes
from lmprep_common.messages import some_of
from lmprep_common.run import work_folder
from lmprep_common.run.deleted_inputs import deleted_inputs, last_place
from lmprep_common.run.work_folder import STATUS_FOLDER, fresh_listing, hidden_name
from lmprep_common.settings import JobSettings, RunSettings
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.disk_array import close_files
from lmprep_common.storage.files import remove_tree, save
from lmprep_common.storage.manifest import JobKind, Manifest, prefixed
from lmprep_common.urls import is_url, without_secrets

log = logging.getLogger(__name__)

_CACHE_SECONDS = 70  # longer than NFS keeps a lookup by default
_POLL_SECONDS = 0.2


class OutputFolder:
    """`job` describes the job before any work, and `patterns` match the files that a trainer would take for its own."""

    def __init__(self, settings: RunSettings, prefix: str, patterns: Sequence[str], job: Manifest) -> None:
        if "/" in prefix or prefix.startswith("."):
            raise UserError(f"prefix={prefix} must be a plain name. The folder goes in output_dir.")
        if is_url(settings.output_dir):
            raise UserError(
                f"output_dir={without_secrets(settings.output_dir)} is a URL, but an output needs a file system. "
                "Write to a folder, and upload that when it is finished."
            )
        self.job = job
        self.prefix = prefix
        self.overwrite = settings.overwrite
        self.folder = Path(settings.output_dir).expanduser()
        self.manifest_path = self.folder / prefixed(prefix, manifests.MANIFEST)
        self.status_folder = self.folder / hidden_name(prefix, STATUS_FOLDER)
        self.rejected: Manifest | None = None  # is not this job's, though it seems to be
        self.settings = settings
        self._patterns = patterns
        self._work_prefix = hidden_name(prefix, manifests.WORK_FOLDER)
        self._trash_prefix = hidden_name(prefix, "lmprep-trash-")
        self.fingerprint = identity.fingerprint(job)
        self.work = self.folder / (self._work_prefix + self.fingerprint)

    # What is in the folder.

    def manifest(self) -> Manifest | None:
        """The manifest that is there, whichever job it belongs to, as it is to be compared with this job."""
        path = self.manifest_path
        deadline = time.monotonic() + _CACHE_SECONDS
        try:
            while not os.path.lexists(path) and path.name in fresh_listing(self.folder) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)  # until this node forgets that it was not there
            return older_rules.in_todays_terms(manifests.load(path), self)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except UserError as error:
            if self.overwrite:
                return None
            raise UserError(f"{error} Choose another output_dir, or add overwrite=true to replace it.") from None

    def finished(self) -> Manifest | None:
        """The manifest, if this very job is finished and all of its files are there."""
        manifest = self.manifest()
        if not manifest or manifest == self.rejected:
            return None
        if self._changes(manifest) or manifests.missing_or_resized(manifest, self.folder):
            return None
        return manifest

    def extendable(self) -> Manifest | None:
        """The manifest of the finished output, if new inputs are all that sets this job apart from it."""
        old = self.manifest()
        if not old or identity.changes(old, self.job, self.settings):
            return None
        inputs = input_changes(old, self.job)
        if inputs.changed or not inputs.added or manifests.missing_or_resized(old, self.folder):
            return None
        return old

    def same_job_but_for_inputs(self) -> Manifest | None:
        """The manifest of the finished output, if only inputs set this job apart from it.

        A job that was stopped while it replaced that output has removed the manifest, and then its own stands in.
        """
        old = self.manifest()
        if old is None and self.folder.is_dir():
            for work in filter(work_folder.has_plan, self._starting_with(self._work_prefix)):
                start = work_folder.read_start(work)
                old = older_rules.in_todays_terms(start.job, self) if start else old
        if old is None or identity.changes(old, self.job, self.settings):
            return None
        return old

    def wait_if_published(self) -> Manifest | None:
        """Like `finished`, but if a listing shows a manifest and no work, waits for this node's cache to expire."""
        deadline = time.monotonic() + _CACHE_SECONDS
        while not (manifest := self.finished()) and time.monotonic() < deadline and self.folder.is_dir():
            names = fresh_listing(self.folder)
            if self.manifest_path.name not in names or any(name.startswith(self._work_prefix) for name in names):
                break
            time.sleep(_POLL_SECONDS)
        return manifest

    def trainers_files(self) -> list[str]:
        """The files in the folder that a trainer would take for this job's."""
        names: set[str] = set()
        for pattern in self._patterns:
            names.update(glob.glob(pattern, root_dir=self.folder))
            names.update(glob.glob(glob.escape(pattern), root_dir=self.folder))  # it may be a plain name
        return sorted(names)

    def has_work(self) -> bool:
        return self.work.name in fresh_listing(self.folder)

    # Refusing it.

    def check(self) -> None:
        """Refuses to go on if that would mix with or replace other data."""
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"output_dir={self.folder} is a file, not a folder.")
        if self.overwrite or not self.folder.is_dir():
            return
        # Files, work, manifest: the order in which a finishing job changes them, so it cannot slip between two looks.
        in_the_way = self.trainers_files()
        was_checked = self.work.exists()
        for other in self._other_work():
            if work_folder.has_batches(other) or work_folder.has_plan(other):
                self._refuse_if_other_job(other)
            was_checked = True  # it is this job, or has done nothing, and it checked the folder when it began
        manifest = self.manifest()
        if manifest:
            self._check_finished_output(manifest)
        elif in_the_way and not was_checked:
            self.refuse_unlisted(in_the_way)

    def refuse_unlisted(self, names: list[str]) -> NoReturn:
        raise UserError(
            f"{self.folder} holds {some_of(names)} without a manifest. "
            "Choose another output_dir, or add overwrite=true to replace files of the same name."
        )

    def require_work(self) -> None:
        """Explains a missing file, if the whole work folder was taken away: by another job, or by someone else."""
        if self.has_work():
            return
        for other in self._other_work():
            self._refuse_if_other_job(other)
        manifest = self.manifest()
        if manifest:
            self._refuse("a finished output", self._changes(manifest))
        raise UserError(f"{self.work} was removed while the job ran. The same command starts it again.")

    def _check_finished_output(self, manifest: Manifest) -> None:
        changes = self._changes(manifest)
        if not changes:
            problems = manifests.missing_or_resized(manifest, self.folder)
            if problems:
                raise UserError(f"The finished output is damaged: {some_of(problems)}. overwrite=true makes it again.")
            return
        if not isinstance(self.settings, JobSettings) or identity.changes(manifest, self.job, self.settings):
            self._refuse("a finished output", changes, old=manifest)
        if self.extendable():
            if not self.settings.extend:
                self._refuse("a finished output", changes, hint="extend=true adds the new files to it. ")
            return
        hint = ""
        if deleted_inputs(manifest, self.job) and not self.settings.extend:
            hint = "extend=true keeps the deleted files' tokens, and adds any new files. "
        self._refuse("a finished output", changes + manifests.missing_or_resized(manifest, self.folder), hint, manifest)

    def _refuse_if_other_job(self, work: Path) -> None:
        start = work_folder.read_start(work)
        if not start:
            if work.exists():
                self._refuse("unfinished work", ["its job.json is lost"])
            return
        other = older_rules.in_todays_terms(start.job, self)
        changes = self._changes(other)
        if start.work_version == identity.WORK_VERSION:  # or none of its work would be used
            changes += identity.differences(other.versions, self.job.versions)
        if changes:
            old = other if work_folder.has_plan(work) else None
            self._refuse("unfinished work", changes, old=old)

    def _changes(self, old: Manifest) -> list[str]:
        inputs = input_changes(old, self.job)
        return identity.changes(old, self.job, self.settings) + inputs.changed + inputs.added

    def _refuse(self, what: str, changes: list[str], hint: str = "", old: Manifest | None = None) -> NoReturn:
        if old:
            hint += older_rules.advice(old, self)
        way_out = "Choose another output_dir, or add overwrite=true to replace it."
        if old and old.kind is not JobKind.EXPORT and deleted_inputs(old, self.job):
            way_out += " Some of its inputs are deleted, so it may be the only copy of their tokens."
        raise UserError(f"{self.folder} holds {what} of a different job: {some_of(changes, 8)}. {hint}{way_out}")

    # Making and removing the work folder.

    def claim(self) -> None:
        """Makes the work folder, or joins the one that is there."""
        self.check()
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.work.exists():
            self._create_work()
        self.restore_work_dirs()
        for other in self._other_work():
            with suppress(FileNotFoundError):  # another rank was quicker
                self._discard_work(other)

    def restore_work_dirs(self) -> None:
        """Makes again what a cleaner of scratch space may have taken: empty folders and old files."""
        for name in (work_folder.PARTS, work_folder.CLAIMS, work_folder.PLAN, work_folder.OWNED):
            (self.work / name).mkdir(exist_ok=True)
        start = work_folder.read_start(self.work)
        if not start or identity.fingerprint(start.job) != self.fingerprint:
            self._record_start(self.work)

    def clean_up(self, keep_status: bool = False) -> None:
        """Removes the hidden folders. They are renamed first, so that no task finds half of one."""
        close_files()
        for hidden in [self.work] if keep_status else [self.work, self.status_folder]:
            with suppress(OSError):  # it is gone already, or the finished folder is read-only
                hidden.rename(self._new_trash_name())
        for trash in self._starting_with(self._trash_prefix):
            remove_tree(trash)

    def note_where_inputs_are(self, manifest: Manifest) -> None:
        """Enters the times and places of inputs that had to be read again in this job's finished manifest.

        The next start then need not read them.
        """
        news = {}
        for number, place in enumerate(input_changes(manifest, self.job).kept):
            was = manifest.inputs[number]
            now = self.job.inputs[place]
            path = os.path.join(self.job.input_root, now.name)
            is_moved = path != last_place(manifest, was)
            if was.crc32 and not now.crc32 and (is_moved or now.mtime_ns != was.mtime_ns):
                news[number] = {"mtime_ns": now.mtime_ns, "seen_at": path if is_moved else was.seen_at}

        def enter_news(values: dict[str, Any]) -> None:
            for number, of_input in news.items():
                values["inputs"][number] |= of_input

        if news:
            self.amend_manifest(manifest, enter_news)

    def amend_manifest(self, manifest: Manifest, edit: Callable[[dict[str, Any]], None]) -> None:
        """Lets `edit` change this job's finished manifest as JSON, if that is safe. It keeps its modification time."""
        if self._other_work():
            return
        with suppress(OSError):  # the folder is read-only
            status = self.manifest_path.stat()
            values = json.loads(self.manifest_path.read_bytes())
            if values["outputs"] != [vars(file) for file in manifest.outputs]:
                return  # another job has replaced it
            edit(values)
            scratch = self._new_trash_name()
            scratch.mkdir()
            save(self.manifest_path, manifests.encode(values), through=scratch)
            os.utime(self.manifest_path, ns=(status.st_atime_ns, status.st_mtime_ns))
            shutil.rmtree(scratch)

    def _create_work(self) -> None:
        new = self._new_trash_name()
        new.mkdir()
        try:
            self._record_start(new)
            new.rename(self.work)
        except OSError:
            remove_tree(new)
            if not self.has_work():  # or another rank has made it
                raise

    def _discard_work(self, other: Path) -> None:
        if work_folder.has_batches(other):
            log.info("The unfinished work in %s cannot be used, and is done again.", other.name)
        moved = other.rename(self.work / secrets.token_hex(8))
        # That job may have put some of its files in place, and only these lists say which they are.
        for listing in list(moved.glob(f"{work_folder.OWNED}/*.json")):
            listing.rename(self.work / work_folder.OWNED / f"{secrets.token_hex(8)}.json")
        remove_tree(moved)

    def _record_start(self, work: Path) -> None:
        batch_bytes = self.settings.batch_bytes if isinstance(self.settings, JobSettings) else None
        work_folder.record_start(work, self.job, batch_bytes)

    def _new_trash_name(self) -> Path:
        return self.folder / (self._trash_prefix + secrets.token_hex(8))

    def _other_work(self) -> list[Path]:
        return [path for path in self._starting_with(self._work_prefix) if path != self.work]

    def _starting_with(self, prefix: str) -> list[Path]:
        return [self.folder / name for name in os.listdir(self.folder) if name.startswith(prefix)]
