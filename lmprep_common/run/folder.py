"""A job's claim on its output folder: is it finished, is another job in the way, where does unfinished work go.

Unfinished work lives in a hidden folder named after the job's fingerprint. Folders appear and vanish by rename,
so any number of ranks may do all of this at once.
"""

import glob
import json
import logging
import os
import secrets
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmprep_common import UserError
from lmprep_common.messages import some_of
from lmprep_common.reading.urls import is_url, without_secrets
from lmprep_common.run import identity
from lmprep_common.run.claims import fresh_listing
from lmprep_common.settings import RunSettings
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.disk_array import close_files
from lmprep_common.storage.files import save
from lmprep_common.storage.manifest import Manifest, prefixed

log = logging.getLogger(__name__)

_CACHE_SECONDS = 70  # longer than NFS keeps a lookup by default


class OutputFolder:
    def __init__(self, settings: RunSettings, prefix: str, patterns: Sequence[str], job: Manifest) -> None:
        if "/" in prefix or prefix.startswith("."):
            raise UserError(f"prefix={prefix} must be a plain name. The folder goes in output_dir.")
        if is_url(settings.output_dir):
            raise UserError(
                f"output_dir={without_secrets(settings.output_dir)} is a URL, but an output needs a file system. "
                "Write to a folder, and upload that when it is finished."
            )
        self.folder, self.prefix, self.job = Path(settings.output_dir).expanduser(), prefix, job
        self.overwrite, self._settings, self._patterns = settings.overwrite, settings, patterns
        self.manifest_path = self.folder / prefixed(prefix, manifests.MANIFEST)
        self._work_prefix = "." + prefixed(prefix, manifests.WORK_FOLDER)
        self._trash_prefix = "." + prefixed(prefix, "lmprep-trash-")
        self.work = self.folder / (self._work_prefix + identity.fingerprint(job))

    def finished(self) -> Manifest | None:
        manifest = self.manifest()
        is_whole = manifest and not self._changes(manifest) and not manifests.missing_or_resized(manifest, self.folder)
        return manifest if is_whole else None

    def extendable(self) -> Manifest | None:
        """The finished output, if new inputs are all that sets this job apart from it."""
        if not (old := self.manifest()) or identity.changes(old, self.job, self._settings):
            return None
        changed, added, _ = identity.input_changes(old, self.job)
        return old if added and not changed and not manifests.missing_or_resized(old, self.folder) else None

    def check(self) -> None:
        """Refuses to go on if that would mix with or replace other data."""
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"output_dir={self.folder} is a file, not a folder.")
        if self.overwrite or not self.folder.is_dir():
            return
        # In the order in which a finishing job changes them, so that it cannot slip between two looks.
        in_the_way, is_ours = self.trainers_files(), self.work.exists()
        for other in self._other_work():
            if any(other.glob("parts/*.ledger")) or any(other.glob("plan/*")) or any(other.glob("assembly-*/files/*")):
                self.refuse_if_other_job(other)
            is_ours = True  # it is this job, or has done nothing, and it checked the folder when it began
        if manifest := self.manifest():
            if changes := self._changes(manifest):
                can_grow = hasattr(self._settings, "extend") and self.extendable()
                if not (can_grow and self._settings.shared("extend")):
                    self._refuse(
                        "a finished output", changes, "extend=true adds the new files to it. " * bool(can_grow)
                    )
            elif problems := manifests.missing_or_resized(manifest, self.folder):
                raise UserError(f"The finished output is damaged: {some_of(problems)}. overwrite=true makes it again.")
        elif in_the_way and not is_ours:
            raise self.without_manifest(in_the_way)

    def without_manifest(self, names: list[str]) -> UserError:
        return UserError(
            f"{self.folder} holds {some_of(names)} without a manifest. "
            "Choose another output_dir, or add overwrite=true to replace files of the same name."
        )

    def refuse_if_other_job(self, work: Path) -> None:
        if not (started := read_start(work)):
            changes = ["its job.json is lost"] * work.exists()
        else:
            old, details = started
            changes = self._changes(old)
            if details.get("work_version") == identity.WORK_VERSION:  # or none of its work would be used
                changes += identity.differences(old.versions, self.job.versions)
        if changes:
            self._refuse("unfinished work", changes)

    def claim(self) -> None:
        """Makes or joins the work folder."""
        self.check()
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.work.exists():
            (new := self.trash_name()).mkdir()
            try:
                self._record_start(new)
                new.rename(self.work)
            except OSError:
                shutil.rmtree(new, ignore_errors=True)
                if self.work.name not in fresh_listing(self.folder):
                    raise
        self.mend()
        for other in self._other_work():
            with suppress(FileNotFoundError):
                if any(other.glob("parts/*.ledger")):
                    log.info("The unfinished work in %s cannot be used, and is done again.", other.name)
                other.rename(moved := self.work / secrets.token_hex(8))
                # It may have put some of its files in place. The second name is release 0.1's.
                for listing in [*moved.glob("owned/*.json"), *moved.glob("**/manifest.re[ap]*")]:
                    listing.rename(self.work / "owned" / f"{secrets.token_hex(8)}.json")
                shutil.rmtree(moved, ignore_errors=True)

    def mend(self) -> None:
        """Cleaners of scratch space take empty folders and old files."""
        for name in ("parts", "board", "plan", "owned"):
            (self.work / name).mkdir(exist_ok=True)
        if not (started := read_start(self.work)) or identity.fingerprint(started[0]) != self.work.name[-16:]:
            self._record_start(self.work)

    def wait_if_published(self) -> Manifest | None:
        """Once a listing shows the manifest and no work, this node's cached names and sizes only need to expire."""
        deadline = time.monotonic() + _CACHE_SECONDS
        while not (manifest := self.finished()) and time.monotonic() < deadline and self.folder.is_dir():
            names = fresh_listing(self.folder)
            if self.manifest_path.name not in names or any(name.startswith(self._work_prefix) for name in names):
                break
            time.sleep(0.2)
        return manifest

    def started_with(self, name: str) -> Any:
        """A fact of the job's first start."""
        return started[1].get(name) if (started := read_start(self.work)) else None

    def require_work(self) -> None:
        """For when something is missing: was the whole work folder taken away, and by whom?"""
        if self.work.name not in fresh_listing(self.folder):
            for other in self._other_work():
                self.refuse_if_other_job(other)
            if manifest := self.manifest():
                self._refuse("a finished output", self._changes(manifest))
            raise UserError(f"{self.work} was removed while the job ran. The same command starts it again.")

    def clean_up(self) -> None:
        close_files()
        with suppress(OSError):  # it is gone already, or the finished folder is read-only
            self.work.rename(self.trash_name())
        for trash in self._starting_with(self._trash_prefix):
            shutil.rmtree(trash, ignore_errors=True)

    def manifest(self) -> Manifest | None:
        deadline, path = time.monotonic() + _CACHE_SECONDS, self.manifest_path
        try:
            while not os.path.lexists(path) and path.name in fresh_listing(self.folder) and time.monotonic() < deadline:
                time.sleep(0.2)  # until this node forgets that it was not there
            return manifests.load(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except UserError as error:
            if self.overwrite:
                return None
            raise UserError(f"{error} Choose another output_dir, or add overwrite=true to replace it.") from None

    def trainers_files(self) -> list[str]:
        """Those in the folder that a trainer would take for this job's. A pattern may also be a plain name."""
        patterns = {spelling for pattern in self._patterns for spelling in (pattern, glob.escape(pattern))}
        return sorted({name for pattern in patterns for name in glob.glob(pattern, root_dir=self.folder)})

    def trash_name(self) -> Path:
        return self.folder / (self._trash_prefix + secrets.token_hex(8))

    def _record_start(self, work: Path) -> None:
        details = {"work_version": identity.WORK_VERSION, "batch_bytes": self._settings.shared("batch_bytes")}
        save(work / "job.json", manifests.encode(vars(self.job) | details))

    def _starting_with(self, prefix: str) -> list[Path]:
        return [self.folder / name for name in os.listdir(self.folder) if name.startswith(prefix)]

    def _other_work(self) -> list[Path]:
        return [path for path in self._starting_with(self._work_prefix) if path != self.work]

    def _changes(self, old: Manifest) -> list[str]:
        changed, added, _ = identity.input_changes(old, self.job)
        return identity.changes(old, self.job, self._settings) + changed + added

    def _refuse(self, what: str, changes: list[str], hint: str = "") -> None:
        raise UserError(
            f"{self.folder} holds {what} of a different job: {some_of(changes, 8)}. "
            f"{hint}Choose another output_dir, or add overwrite=true to replace it."
        )


def read_start(work: Path) -> tuple[Manifest, dict[str, Any]] | None:
    """The job of a work folder, and all that was noted of its first start. None if that is lost."""
    with suppress(FileNotFoundError, UserError):
        content = (work / "job.json").read_bytes()
        return manifests.decode(content, work), json.loads(content)
    return None
