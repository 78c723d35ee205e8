"""One self-contained HTML page about outputs. Scripts know this module as `lm.report`."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from lmprep_common import UserError
from lmprep_common.inspect.drop_samples import DropSamples, drops_of
from lmprep_common.inspect.measures import Measured, measure
from lmprep_common.inspect.opening import sets_at
from lmprep_common.inspect.status import by_numbers, holds_only_other_jobs, jobs_at
from lmprep_common.keys import flatten
from lmprep_common.messages import printable
from lmprep_common.settings import ToolSettings
from lmprep_common.status.jobs import State
from lmprep_common.status.table import StatusRow, rows_of, spelled
from lmprep_common.storage.manifest import MANIFEST, JobKind, Upstream
from lmprep_common.tokens.document_set import DocumentSet
from lmprep_common.tokens.finding import Finder, paths_of

__all__ = ["destination", "drops_of", "jobs_of", "measure", "outputs_of", "page"]

_START_OF_A_REPORT = re.compile(rb"<!doctype html>.*<title>lmprep: ", re.DOTALL)
_HEAD_BYTES = 1 << 10


class _EarlierJob(NamedTuple):
    job: Upstream
    went_into: list[str]  # the names of outputs


def destination(given: str) -> Path:
    """Gives the path for a report, with its folder made. It refuses to replace any file but an earlier report."""
    path = Path(given).expanduser()
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name the page to write, such as {path / 'report.html'}.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not _START_OF_A_REPORT.match(file.read(_HEAD_BYTES)):
                raise UserError(f"{path} is not a report, and would be overwritten. Name another file.")
    elif path.suffix not in (".html", ".htm") and _is_in_an_output(path):
        raise UserError(f"{path} could pass for a file of the output that it lies in. Give it the ending .html.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def outputs_of(settings: ToolSettings) -> list[DocumentSet]:
    """Opens the input's finished token sets. A folder of jobs, such as a sweep leaves, stands for all of them."""
    output_file = getattr(settings, "output_file", None)
    if output_file:  # a copy of the script may write there without asking `destination`
        destination(output_file)
    finder = Finder(settings.tokenizer, settings.dtype)
    document_sets: list[DocumentSet] = []
    for path in paths_of(settings.input):
        jobs = jobs_at([path])
        if holds_only_other_jobs(path) or any(job.state is not State.FINISHED for job in jobs):
            for job in jobs:
                if job.state is State.FINISHED:
                    document_sets += sets_at(finder, job.manifest_path)
        else:
            document_sets += sets_at(finder, path)
    return document_sets


def jobs_of(settings: ToolSettings) -> list[StatusRow]:
    """Gives the rows of `action=status` for the input, which include the jobs that are not finished."""
    return rows_of(jobs_at(paths_of(settings.input)))


def page(outputs: list[Measured], drops: DropSamples, jobs: Sequence[StatusRow] = ()) -> str:
    """Renders the table of jobs, and what `measure` gave, side by side."""
    try:
        import jinja2

        from lmprep_common.inspect.plots import plots_of
    except ModuleNotFoundError as error:
        raise UserError(f"The report needs {error.name}: pip install 'lmprep[report]'") from None
    _name(outputs)
    outputs = sorted(outputs, key=lambda output: by_numbers(output.name))
    job_paths = [job.path for job in jobs]
    template = files("lmprep_common.inspect").joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, finalize=_escaped).render(
        jobs=jobs,
        job_names=_short_names(job_paths, job_paths),
        spelled=spelled,
        outputs=outputs,
        lineage=_lineage_of(outputs),
        drops=drops,
        plots=plots_of(outputs),
        settings=_settings_of(outputs),
        is_one_job=_is_one_job(outputs),
    )


def _escaped(value: Any) -> Any:
    """Shows the control characters in a text, which could reorder what follows it. Markup is left as it is."""
    return printable(value) if type(value) is str else value


def _short_names(paths: list[str], folders: Iterable[str | Path]) -> list[str]:
    """Gives each path from the folder that all of `folders` lie in."""
    if not paths:
        return []
    root = os.path.commonpath([os.path.dirname(folder) for folder in folders])
    return [os.path.relpath(path, root) for path in paths]


def _is_in_an_output(path: Path) -> bool:
    """Looks for a manifest, or a job's hidden folder, as far up as a split's files lie below theirs."""
    for folder in path.resolve().parents[:3]:
        if any(folder.glob(f"*{MANIFEST}")) or any(folder.glob(".*lmprep-*")):
            return True
    return False


def _name(outputs: list[Measured]) -> None:
    """Names each output by its path below the folder that they share."""
    folders = Counter(output.document_set.folder for output in outputs)
    paths = []
    for document_set in (output.document_set for output in outputs):
        if folders[document_set.folder] == 1:
            paths.append(str(document_set.folder))
        elif document_set.manifest and document_set.manifest.kind is JobKind.EXPORT:
            paths.append(f"{document_set.folder}/{document_set.info.name}")
        else:
            paths.append(document_set.path)
    for output, name in zip(outputs, _short_names(paths, folders), strict=True):
        output.name = printable(name)


def _lineage_of(outputs: list[Measured]) -> list[_EarlierJob]:
    """Lists each earlier job once, since a sweep's outputs share them."""
    jobs: dict[str, _EarlierJob] = {}
    for output in outputs:
        for job in output.document_set.lineage:
            jobs.setdefault(repr(job), _EarlierJob(job, [])).went_into.append(output.name)
    return list(jobs.values())


def _is_one_job(outputs: list[Measured]) -> bool:
    return all(output.document_set.manifest is outputs[0].document_set.manifest for output in outputs)


def _settings_of(outputs: list[Measured]) -> dict[str, list[str]]:
    """Gives each output's value by key: all keys of a single job, and of several those that differ."""
    settings = []
    for output in outputs:
        manifest = output.document_set.manifest
        settings.append(flatten(manifest.settings) if manifest else {})
    shown = {}
    for key in sorted(set().union(*settings)):
        values = [printable(json.dumps(each.get(key), ensure_ascii=False)) for each in settings]
        if _is_one_job(outputs) or len(set(values)) > 1:
            shown[key] = values
    return shown
