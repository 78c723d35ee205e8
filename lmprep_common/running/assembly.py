"""Writes the final files, resumably, and puts them in place.

One process assembles at a time, without a lock: it renames the assembly folder to a name of its own. Every path it
uses lies under that name, so once another process takes the folder, the first can no longer create or publish
anything. Through a file that it still has open it can only write the bytes that belong there.
"""

import json
import logging
import os
import secrets
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats import manifest as manifests
from lmprep_common.formats import npy
from lmprep_common.formats.corpus import TABLE_ROW, Written, with_columns
from lmprep_common.formats.disk_array import Deferred, OutputFile
from lmprep_common.formats.manifest import Manifest, prefixed
from lmprep_common.running.output import Output
from lmprep_common.running.parts import sync
from lmprep_common.words import megabytes

log = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 1.0
_PATIENCE_SECONDS = 5.0  # without a heartbeat for this long, the assembler is taken for dead


class Assembly:
    def __init__(self, output: Output, folder: Path) -> None:
        self.output, self.folder = output, folder
        self.scratch = folder / "scratch"
        self.outputs: list[dict[str, Any]] = []
        shutil.rmtree(self.scratch, ignore_errors=True)
        for name in ("scratch", "files", "old"):
            (folder / name).mkdir(exist_ok=True)
        self._checkpoints: dict[str, tuple[int, int]] = {}
        self._unsynced: dict[Path, tuple[str, int, int]] = {}
        self._synced_at = time.monotonic()
        with suppress(FileNotFoundError):
            for line in (folder / "checkpoints").read_bytes().splitlines():
                with suppress(ValueError):  # cut short by a crash
                    name, size, checksum = json.loads(line)
                    self._checkpoints[name] = size, checksum

    def write_stream(self, name: str, written: Written, documents: int, table_name: str) -> dict[str, Any]:
        """Writes a set of token files with its document table, and returns their part of the manifest."""
        files = [self.write(file) for file in written.files]
        rows = (with_columns(block, TABLE_ROW) for block in written.rows)
        table = self.write(npy.write_chunks(table_name, TABLE_ROW, documents, _exactly(documents, rows)))
        for file in written.side_files:
            self.write(file, resumable=False)
        return {"name": name, "format": written.format, "files": files, "table": table}

    def write_tokenizer(self, content: bytes) -> str:
        return self.write(OutputFile(prefixed(self.output.prefix, manifests.TOKENIZER), [content]))

    def write(self, file: OutputFile, resumable: bool = True) -> str:
        path = self._staged(len(self.outputs))
        size, checksum = self._checkpoints.get(file.name, (0, 0)) if resumable else (0, 0)
        if not size or not path.exists() or path.stat().st_size < size:
            size = checksum = 0
            path.unlink(missing_ok=True)
        to_skip = size
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as staged, ThreadPoolExecutor(1) as writer:
            writing = writer.submit(staged.seek, size)  # one chunk is written while the next is read and summed
            for chunk in file.chunks:
                if isinstance(chunk, Deferred) and chunk.size <= to_skip:
                    to_skip -= chunk.size
                    continue
                data = _bytes_of(chunk.load() if isinstance(chunk, Deferred) else chunk)
                data, to_skip = data[to_skip:], max(0, to_skip - len(data))
                size, checksum = size + len(data), zlib.crc32(data, checksum)
                writing.result()
                writing = writer.submit(_write_behind, staged, data)
                if time.monotonic() - self._synced_at > _CHECKPOINT_SECONDS:
                    writing.result()
                    self._unsynced[path] = file.name, size, checksum
                    self._checkpoint()
            writing.result()
        self._unsynced[path] = file.name, size, checksum
        self.outputs.append({"name": file.name, "size": size, "crc32": f"{checksum:08x}"})
        return file.name

    def _staged(self, number: int) -> Path:
        return self.folder / "files" / f"{number}.staged"  # not a name that a trainer's recursive glob would take

    def _checkpoint(self) -> None:
        """By time and not by file, so that many small files do not each wait for the disk."""
        for path in self._unsynced:
            sync(path)
        with (self.folder / "checkpoints").open("a") as journal:
            journal.writelines("\n" + json.dumps(state) for state in self._unsynced.values())
        self._unsynced, self._synced_at = {}, time.monotonic()

    def finish(self, build: Callable[["Assembly"], Manifest]) -> Manifest:
        ready, started = self.folder / "manifest.ready", time.monotonic()
        if not ready.exists():
            manifest = self.output.job | build(self) | {"outputs": self.outputs}
            if len({output["name"] for output in self.outputs}) < len(self.outputs):
                raise UserError("The script gives two of its files the same name.")
            self._checkpoint()
            self.save(ready.name, manifests.encode(manifest))
        manifest = manifests.load(ready)
        self.output.check()
        self._publish(manifest)
        self.save("manifest.copy", ready.read_bytes()).rename(self.output.manifest_path)
        sync(self.output.folder)
        size = sum(output["size"] for output in manifest["outputs"])
        log.info("Assembled %s in %.1f s.", megabytes(size), time.monotonic() - started)
        return manifest

    def save(self, name: str, content: bytes) -> Path:
        """A file in the assembly folder that is whole or absent."""
        partial = self.folder / "scratch" / name
        partial.write_bytes(content)
        sync(partial)
        return partial.rename(self.folder / name)

    def _publish(self, manifest: Manifest) -> None:
        """The old output goes first, manifest and all, so that its files never stand among the new ones."""
        folder = self.output.folder
        staged = {output["name"]: self._staged(number) for number, output in enumerate(manifest["outputs"])}
        waiting = {name: path for name, path in staged.items() if path.exists()}
        self.folder.stat()  # had the folder been taken from us, nothing would seem to be waiting
        if waiting and self.output.manifest_path.exists():
            self.output.manifest_path.rename(self.folder / "manifest.replaced")
        replaced = self.output.work / "replaced"
        for old in [*self.folder.glob("manifest.replaced"), *replaced.glob("**/manifest.re[ap]*")]:
            with suppress(UserError):  # someone else's manifest.json lists nothing of ours
                for name in (output["name"] for output in manifests.load(old)["outputs"]):
                    is_inside = not os.path.isabs(name) and ".." not in Path(name).parts
                    if is_inside and (name in waiting or name not in staged) and (folder / name).is_file():
                        (folder / name).rename(self.folder / "old" / secrets.token_hex(8))
        for name, path in waiting.items():
            (folder / name).parent.mkdir(exist_ok=True)
            path.rename(folder / name)
        for parent in {(folder / name).parent for name in staged}:
            sync(parent)


def assemble(
    output: Output, build: Callable[[Assembly], Manifest], rank: int = 0, world_size: int = 1
) -> Manifest | None:
    """`build` writes the files and returns the manifest's results. None if a fellow rank is seen doing so."""
    fellows, role = f"assembly-{world_size}-", f"assembly-{world_size}-{rank}-"
    patience, was_deposed = _PATIENCE_SECONDS, False
    while not (manifest := output.finished()):
        current = _assembly_folder(output)
        # An earlier run of this same rank is most likely dead. If not, it becomes the one that waits.
        is_free = current.name == "assembly-unowned" or (current.name.startswith(role) and not was_deposed)
        if not is_free and _is_alive(current, patience):
            if current.name.startswith(fellows) and not current.name.startswith(role):
                return None
            continue
        mine = output.work / (role + secrets.token_hex(8))
        try:
            current.rename(mine)
            with _heartbeat(mine):
                manifest = Assembly(output, mine).finish(build)
            break
        except (OSError, UserError):
            if mine.exists() or current.exists():
                raise
            log.info("Another task took over the assembly.")
            patience, was_deposed = patience * 2 if was_deposed else patience, True
    output.clean_up()
    return manifest


def _assembly_folder(output: Output) -> Path:
    for _ in range(100):  # a listing may miss a folder that is being renamed
        if names := [name for name in os.listdir(output.work) if name.startswith("assembly-")]:
            return output.work / names[0]
        time.sleep(0.01)
    raise UserError(f"{output.work} is damaged. Delete it and run again.")


def _is_alive(folder: Path, patience: float) -> bool:
    def beat() -> bytes | None:
        try:
            return (folder / "heartbeat").read_bytes()
        except FileNotFoundError:
            return None

    first, deadline = beat(), time.monotonic() + patience
    while time.monotonic() < deadline:
        time.sleep(0.05)
        if beat() != first or not folder.exists():
            return True
    return False


@contextmanager
def _heartbeat(folder: Path) -> Iterator[None]:
    def beat() -> None:
        beats = 0
        while not stopped.wait(0.5):
            with suppress(OSError):
                (folder / "heartbeat").write_text(secrets.token_hex(8))
                if (beats := beats + 1) % 60 == 0:
                    size = sum(path.stat().st_size for path in (folder / "files").iterdir())
                    log.info("Assembling: %s written.", megabytes(size))

    stopped = threading.Event()
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _exactly(count: int, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    for block in blocks:
        count -= len(block)
        yield block
    if count:
        raise UserError("The script's writer must give one row for each document. Drop documents before it.")


def _write_behind(file: Any, data: memoryview) -> int:
    """Has the disk start on the data now, so that the next sync finds little to wait for."""
    written = file.write(data)
    file.flush()
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return int(written)


def _bytes_of(chunk: bytes | np.ndarray) -> memoryview:
    return memoryview(chunk) if isinstance(chunk, bytes) else np.ascontiguousarray(chunk).view(np.uint8).data
