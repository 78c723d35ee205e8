"""Finds the jobs below the folders that a user names, and gives their table as CSV."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmprep_common.messages import printable
from lmprep_common.status.jobs import JobStatus, statuses_below, statuses_in
from lmprep_common.status.table import StatusRow, spelled

_STARTS_A_FORMULA = ("=", "+", "-", "@")
_FIRST_COLUMNS = ("path", "state")
_COUNT_COLUMNS = ("documents", "tokens", "dropped")
_LAST_COLUMNS = ("share_done", "text_bytes_per_second", "seconds_left", "cause", "log", "command")


def jobs_at(paths: Sequence[str]) -> list[JobStatus]:
    """Gives the status of each job in or below these paths, once. A job's manifest or prefix names it too."""
    found: dict[Path, JobStatus] = {}
    for path in map(Path, paths):
        if path.is_dir():
            statuses = statuses_below(path)
        else:
            statuses = [each for each in statuses_in([path.parent]) if _is_named_by(each, path)]
        found |= {status.manifest_path: status for status in statuses}
    return sorted(found.values(), key=lambda status: by_numbers(str(status.manifest_path)))


def holds_only_other_jobs(path: str) -> bool:
    """Tells whether `path` is a folder that is no job's own, but has jobs below it, as a sweep's has."""
    folder = Path(path)
    if not folder.is_dir() or statuses_in([folder]):
        return False
    # As a rule the first folder tells, which saves reading a thousand manifests twice.
    first = next((child for child in folder.iterdir() if child.is_dir()), None)
    return first is not None and bool(statuses_in([first]) or statuses_below(folder))


def by_numbers(name: str) -> list[Any]:
    """Gives a key by which a sweep's weight-5 sorts before its weight-10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)", name)
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def as_csv(rows: Sequence[StatusRow]) -> str:
    """Gives the table with a column for each setting that differs, and one for each reason to drop."""
    keys = dict.fromkeys(key for row in rows for key in row.settings)
    reasons = sorted({reason for row in rows for reason in row.dropped or {}})
    own_titles = {*_FIRST_COLUMNS, *_COUNT_COLUMNS, *_LAST_COLUMNS}
    titles = [*_FIRST_COLUMNS, *(f"settings.{key}" if key in own_titles else key for key in keys), *_COUNT_COLUMNS]
    titles += [*(f"dropped: {reason}" for reason in reasons), *_LAST_COLUMNS]

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, titles))
    for row in rows:
        values: list[Any] = [row.path, row.state, *(row.settings.get(key) for key in keys), row.documents, row.tokens]
        if row.dropped is None:
            values += [None for _ in ["dropped", *reasons]]
        else:
            values += [sum(row.dropped.values()), *(row.dropped.get(reason, 0) for reason in reasons)]
        values += [getattr(row, name) for name in _LAST_COLUMNS]
        writer.writerow(map(_cell, values))
    return text.getvalue()


def _is_named_by(status: JobStatus, path: Path) -> bool:
    return path == status.manifest_path or path.name == status.prefix or path.name.startswith(f"{status.prefix}_")


def _cell(value: Any) -> str:
    """Spells a value. A spreadsheet would run text that starts as a formula does, unless an apostrophe comes first."""
    if value is None:
        return ""
    text = printable(spelled(value))
    if not isinstance(value, int | float) and text.lstrip().startswith(_STARTS_A_FORMULA):
        return "'" + text
    return text
