"""One table of jobs: what a sweep prints at its end, and what inspect_tokens.py prints for a folder of jobs."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmprep_common.keys import flatten
from lmprep_common.messages import counted, format_bytes, printable
from lmprep_common.run.progress import format_seconds
from lmprep_common.status.jobs import JobStatus, State

_NUMBER_COLUMNS = ("documents", "tokens")


@dataclass(kw_only=True)
class StatusRow:
    """This is printed as JSON, and docs/tools.md describes its keys. What does not apply to a job is None."""

    path: str  # its folder, followed by its prefix if other jobs share that folder
    state: State
    settings: dict[str, Any]  # by dotted key, those in which the jobs differ
    documents: int | None
    tokens: int | None
    dropped: dict[str, int] | None
    share_done: float | None
    text_bytes_per_second: float | None
    seconds_left: float | None
    cause: str | None
    log: str | None
    command: str | None  # which finishes a job that has failed or stopped

    @property
    def progress(self) -> str:
        """How far an unfinished job is, in words."""
        clauses = []
        if self.share_done is not None:
            clauses.append(f"{self.share_done:.0%} done" if self.share_done < 0.99 else f"{self.share_done:.1%} done")
        if self.text_bytes_per_second is not None:
            clauses.append(f"{format_bytes(self.text_bytes_per_second)}/s")
        if self.seconds_left is not None:
            clauses.append(f"{format_seconds(self.seconds_left)} left")
        return ", ".join(clauses)


def rows_of(statuses: Sequence[JobStatus]) -> list[StatusRow]:
    """Gives a row for each job, in the same order."""
    jobs_in = Counter(status.folder for status in statuses)
    rows = []
    for status, settings in zip(statuses, _differing_settings(statuses), strict=True):
        path = status.folder / status.prefix if jobs_in[status.folder] > 1 else status.folder
        counts = status.counts
        rows.append(
            StatusRow(
                path=os.path.abspath(path),
                state=status.state,
                settings=settings,
                documents=counts.written if counts else None,
                tokens=counts.tokens if counts and status.manifest and status.manifest.has_tokens else None,
                dropped=counts.dropped if counts else None,
                share_done=status.share_done,
                text_bytes_per_second=status.text_bytes_per_second,
                seconds_left=status.seconds_left,
                cause=status.cause,
                log=status.log,
                command=_command_to_finish(status),
            )
        )
    return rows


def table_text(rows: Sequence[StatusRow]) -> str:
    """Gives the table, then what is known of each job that has failed or stopped, and then the totals."""
    lines = _aligned([_cells(row) for row in rows])
    for row in rows:
        if row.cause or row.command:
            lines += ["", *_trouble_lines(row)]
    states = Counter(row.state for row in rows)
    totals = ", ".join(f"{states[state]:,} {state}" for state in State if states[state])
    return "\n".join([*lines, "", f"{counted(len(rows), 'job')}: {totals}."])


def spelled(value: Any) -> str:
    """Gives a setting's value much as it is typed."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    return json.dumps(value, ensure_ascii=False)


def _differing_settings(statuses: Sequence[JobStatus]) -> list[dict[str, Any]]:
    """Gives each job's values of the keys that differ. A job does not count for keys that its script lacks."""
    flat = [flatten(status.settings) for status in statuses]
    keys_under: dict[str, dict[str, None]] = defaultdict(dict)  # such as where.language under where
    for settings in flat:
        for key in settings:
            keys_under[key.partition(".")[0]][key] = None
    complete = []
    values: dict[str, set[str]] = defaultdict(set)
    for status, settings in zip(statuses, flat, strict=True):
        own = {key: settings.get(key) for top in status.settings for key in keys_under[top]}
        complete.append(own)
        for key, value in own.items():
            values[key].add(repr(value))
    return [{key: value for key, value in own.items() if len(values[key]) > 1} for own in complete]


def _command_to_finish(status: JobStatus) -> str | None:
    was_finished = bool(status.manifest and status.manifest.streams)  # and is damaged: verify gives its repair
    if status.state in (State.FAILED, State.STOPPED) and not was_finished:
        return status.command or None
    return None


def _cells(row: StatusRow) -> dict[str, str]:
    cells = {
        "job": _from_here(row.path),
        "state": str(row.state),
        "settings": " ".join(f"{key}={spelled(value)}" for key, value in row.settings.items()),
        "documents": "" if row.documents is None else f"{row.documents:,}",
        "tokens": "" if row.tokens is None else f"{row.tokens:,}",
        "dropped": "; ".join(f"{count:,} {reason}" for reason, count in (row.dropped or {}).items()),
        "progress": row.progress,
    }
    return {title: _in_one_line(text) for title, text in cells.items()}


def _aligned(rows: list[dict[str, str]]) -> list[str]:
    """Lays the cells out under their titles, leaving out the columns that are empty."""
    widths: dict[str, int] = {}
    for title in rows[0] if rows else ():
        widest = max(len(row[title]) for row in rows)
        if widest:
            widths[title] = max(widest, len(title))
    lines = []
    for row in [{title: title for title in widths}, *rows]:
        cells = []
        for title, width in widths.items():
            cells.append(row[title].rjust(width) if title in _NUMBER_COLUMNS else row[title].ljust(width))
        lines.append("  ".join(cells).rstrip())
    return lines


def _trouble_lines(row: StatusRow) -> Iterator[str]:
    yield f"{_in_one_line(_from_here(row.path))} ({row.state})"
    for label, text in {"cause": row.cause, "log": row.log, "finish": row.command}.items():
        if text:
            yield f"  {label:<7}" + printable(text).replace("\n", "\n" + " " * 9)


def _from_here(path: str) -> str:
    if Path(path).is_relative_to(Path.cwd()):
        return os.path.relpath(path)
    return path


def _in_one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")
