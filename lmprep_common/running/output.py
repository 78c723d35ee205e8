"""A job's claim on its output folder: is it finished, is another job in the way, where does unfinished work go.

Unfinished work lives in a hidden folder named after the job's fingerprint. Folders appear and vanish by rename,
so any number of ranks may do all of this at once.
"""

import fnmatch
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import lmprep_common
from lmprep_common import UserError
from lmprep_common.formats import manifest as manifests
from lmprep_common.formats.disk_array import close_files
from lmprep_common.formats.manifest import Manifest, prefixed
from lmprep_common.reading.inputs import InputFile
from lmprep_common.running.parts import sync
from lmprep_common.words import some_of

# The tokenizer counts by its contents and the inputs by name, size and time, wherever they are.
_LOCATION_KEYS = ("input", "tokenizer.path", "tokenizer.vocab_file", "tokenizer.merge_file")


@dataclass(frozen=True)
class Script:
    name: str
    text: str
    command: str


def describe_job(
    script: Script, settings: dict[str, Any], inputs: Sequence[InputFile], libraries: Sequence[str]
) -> Manifest:
    """The part of the manifest that is known before any work."""
    root = os.path.commonpath([os.path.dirname(file.path) for file in inputs])
    return {
        "lmprep_format": manifests.FORMAT_VERSION,
        "lmprep_version": lmprep_common.__version__,
        "command": script.command,
        "working_directory": os.getcwd(),
        "settings": json.loads(json.dumps(settings, default=str)),
        "versions": {library: version(library) for library in libraries},
        "tokenizer": None,
        "script": {"name": script.name, "text": script.text},
        "input_root": root,
        "inputs": [{"name": f.path[len(root) :].lstrip("/"), "size": f.size, "mtime_ns": f.mtime_ns} for f in inputs],
    }


class Output:
    def __init__(self, folder: str, prefix: str, patterns: Sequence[str], job: Manifest, overwrite: bool) -> None:
        if "/" in prefix or prefix.startswith("."):
            raise UserError(f"prefix={prefix} must be a plain name. The folder goes in output_dir.")
        self.folder, self.prefix, self.job, self.overwrite = Path(folder).expanduser(), prefix, job, overwrite
        self.manifest_path = self.folder / prefixed(prefix, manifests.MANIFEST)
        self._patterns = patterns
        self._work_prefix = "." + prefixed(prefix, manifests.WORK_FOLDER)
        self._trash_prefix = "." + prefixed(prefix, "lmprep-trash-")
        self._identity = _identity(job)
        fingerprint = hashlib.sha256(json.dumps([self._identity, job["versions"]], sort_keys=True).encode())
        self.work = self.folder / (self._work_prefix + fingerprint.hexdigest()[:16])

    def finished(self) -> Manifest | None:
        manifest = self._manifest()
        if (
            manifest
            and _identity(manifest) == self._identity
            and not manifests.missing_or_resized(manifest, self.folder)
        ):
            return manifest
        return None

    def check(self) -> None:
        """Refuses to go on if that would mix with or replace other data."""
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"output_dir={self.folder} is a file, not a folder.")
        if self.overwrite or not self.folder.is_dir():
            return
        # In the order in which a finishing job changes them, so that it cannot slip between two looks.
        in_the_way = [name for name in self._data_files() if any(fnmatch.fnmatch(name, p) for p in self._patterns)]
        is_ours = self.work.exists()
        for other in self._other_work():
            with suppress(FileNotFoundError):
                if any(other.glob("parts/*.ledger")) or any(other.glob("assembly-*/files/*")):
                    self._refuse("unfinished work", self._changes(manifests.load(other / "job.json"), unfinished=True))
        if manifest := self._manifest():
            if changes := self._changes(manifest, unfinished=False):
                self._refuse("a finished output", changes)
            if problems := manifests.missing_or_resized(manifest, self.folder):
                raise UserError(f"The finished output is damaged: {some_of(problems)}. overwrite=true makes it again.")
        elif in_the_way and not is_ours:
            raise UserError(
                f"{self.folder} holds {some_of(in_the_way)} without a manifest. "
                "Choose another output_dir, or add overwrite=true to replace files of the same name."
            )

    def claim(self, **details: Any) -> Manifest:
        """Makes or joins the work folder, and returns the job as it was first started, with its `details`."""
        self.check()
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.work.exists():
            new = self._trash_name()
            try:
                for name in ("parts", "replaced", "assembly-unowned"):
                    (new / name).mkdir(parents=True)
                (new / "job.json").write_bytes(manifests.encode(self.job | details))
                sync(new / "job.json")
                new.rename(self.work)
            except OSError:
                shutil.rmtree(new, ignore_errors=True)
                if not self.work.exists():
                    raise
        for other in self._other_work():
            # Its manifests are kept until we publish, since it may have put some of its files in place.
            with suppress(FileNotFoundError):
                other.rename(moved := self.work / "replaced" / secrets.token_hex(8))
                for bulk in [moved / "parts", *moved.glob("assembly-*/files"), *moved.glob("assembly-*/scratch")]:
                    shutil.rmtree(bulk, ignore_errors=True)
        return manifests.load(self.work / "job.json")

    def clean_up(self) -> None:
        close_files()
        with suppress(OSError):  # it is gone already, or the finished folder is read-only
            self.work.rename(self._trash_name())
        for trash in self._starting_with(self._trash_prefix):
            shutil.rmtree(trash, ignore_errors=True)

    def _manifest(self) -> Manifest | None:
        try:
            return manifests.load(self.manifest_path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except UserError as error:
            if self.overwrite:
                return None
            raise UserError(f"{error} Choose another output_dir, or add overwrite=true to replace it.") from None

    def _data_files(self) -> list[str]:
        subfolders = {os.path.dirname(pattern) for pattern in self._patterns}
        found = (path for folder in subfolders for path in (self.folder / folder).glob("*"))
        return sorted(str(path.relative_to(self.folder)) for path in found)

    def _starting_with(self, prefix: str) -> list[Path]:
        return [self.folder / name for name in os.listdir(self.folder) if name.startswith(prefix)]

    def _other_work(self) -> list[Path]:
        return [path for path in self._starting_with(self._work_prefix) if path != self.work]

    def _trash_name(self) -> Path:
        return self.folder / (self._trash_prefix + secrets.token_hex(8))

    def _changes(self, old: Manifest, unfinished: bool) -> list[str]:
        before, now = _identity(old), self._identity
        changes = [
            f"the {part} changed" for part in ("script text", "tokenizer's contents") if before[part] != now[part]
        ]
        compared = [(before["settings"], now["settings"]), *[(old["versions"], self.job["versions"])] * unfinished]
        for was, new in compared:
            for key in sorted(was.keys() | new.keys()):
                if was.get(key) != new.get(key):
                    values = (json.dumps(side.get(key), ensure_ascii=False) for side in (was, new))
                    changes.append(f"{key} was {next(values)}, is {next(values)}")
        for name in sorted(before["inputs"].keys() | now["inputs"].keys()):
            was, new = before["inputs"].get(name), now["inputs"].get(name)
            if was and new and was != new:
                changes.append(f"the input {name} has another {'size' if was[0] != new[0] else 'modification time'}")
            elif was != new:
                changes.append(f"the input {name} is {'new' if new else 'gone'}")
        return changes or (["the order of the inputs changed"] if before != now else [])

    def _refuse(self, what: str, changes: list[str]) -> None:
        raise UserError(
            f"{self.folder} holds {what} of a different job: {some_of(changes, 8)}. "
            "Choose another output_dir, or add overwrite=true to replace it."
        )


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _identity(job: Manifest) -> dict[str, Any]:
    return {
        "script text": job["script"]["text"],
        "tokenizer's contents": (job["tokenizer"] or {}).get("sha256"),
        "settings": {key: value for key, value in flatten(job["settings"]).items() if key not in _LOCATION_KEYS}
        | {"markers": job.get("markers")},
        "inputs": {file["name"]: [file["size"], file["mtime_ns"]] for file in job["inputs"]},
        "order": [file["name"] for file in job["inputs"]],
    }
