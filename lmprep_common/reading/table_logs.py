"""Refuses Delta Lake, Iceberg and Hudi tables. Their Parquet files hold deleted rows too; only a log tells which."""

import glob
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lmprep_common import UserError
from lmprep_common.urls import is_url, parse_url


class _TableKind(NamedTuple):
    name: str
    sign: str  # a glob, from the table's folder, for files of its log
    sign_pattern: re.Pattern[str]  # the same, to search a path for


_DELTA = _TableKind("a Delta Lake", "_delta_log/*", re.compile("/_delta_log/"))
_KINDS = [
    _DELTA,
    _TableKind("an Iceberg", "metadata/*.metadata.json*", re.compile(r"/metadata/[^/]*\.metadata\.json")),
    _TableKind("a Hudi", ".hoodie/hoodie.properties", re.compile(r"/\.hoodie/")),
]


def require_no_table_log(parquet_files: list[str], found: Iterable[str], key: str) -> None:
    """`found` is all that the folder or glob gave, of which `parquet_files` would be read."""
    if not parquet_files:
        return
    tables = _remote_tables(parquet_files, found) if is_url(parquet_files[0]) else _local_tables(parquet_files)
    for folder, kind in tables:
        raise UserError(
            f"{folder} is {kind.name} table. Its files may also hold rows that were deleted or replaced, which only "
            f"its log tells. {_way_out(folder, kind, key)}"
        )


def _local_tables(files: list[str]) -> Iterator[tuple[str, _TableKind]]:
    folders = {os.path.dirname(file) for file in files}
    for folder in _with_parents(map(os.path.abspath, folders)):
        for kind in _KINDS:
            if any(glob.iglob(os.path.join(glob.escape(folder), kind.sign))):
                yield folder, kind


def _remote_tables(files: list[str], found: Iterable[str]) -> Iterator[tuple[str, _TableKind]]:
    folders = _with_parents({os.path.dirname(file) for file in files})
    for path in found:
        for kind in _KINDS:
            sign = kind.sign_pattern.search(path)
            if sign and path[: sign.start()] in folders:
                yield path[: sign.start()], kind
    # A glob does not show the log. Asking costs requests, so only object stores are asked, and only above one file.
    url = parse_url(files[0])
    if url.is_web or url.scheme == "hf":
        return
    for folder in _with_parents([os.path.dirname(files[0])]):
        for kind in _KINDS:
            if _has_files(f"{folder}/{kind.sign}"):
                yield folder, kind


def _has_files(pattern: str) -> bool:
    from lmprep_common.reading.remote.listing import files_at  # on use, for start-up time

    try:
        return bool(files_at(pattern))
    except UserError:  # a login may reach no further up than the data
        return False


def _with_parents(folders: Iterable[str]) -> dict[str, None]:
    """The folders and all above them, as an ordered set."""
    found: dict[str, None] = {}
    for folder in sorted(folders):
        while folder not in found and not folder.endswith(":"):  # which is what remains of a URL
            found[folder] = None
            folder = os.path.dirname(folder)
    return found


def _way_out(folder: str, kind: _TableKind, key: str) -> str:
    if kind is not _DELTA:
        return f"Write its live rows out as plain Parquet, with the engine that made it, and give {key}= that folder."
    program = (
        "import sys, deltalake, pyarrow.dataset as d; "
        "d.write_dataset(deltalake.DeltaTable(sys.argv[1]).to_pyarrow_dataset(), sys.argv[2], format='parquet')"
    )
    return (
        f"Write its live rows out, and then set {key}=live_rows:\n"
        f'  pip install deltalake\n  python -c "{program}" {shlex.quote(folder)} live_rows'
    )
