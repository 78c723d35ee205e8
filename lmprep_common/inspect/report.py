"""One self-contained HTML page about outputs. Scripts know this module as `lm.report`."""

import json
import os
import re
from collections import Counter
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from lmprep_common import UserError
from lmprep_common.inspect.drop_samples import DropSamples, drops_of
from lmprep_common.inspect.measures import Measured, measure
from lmprep_common.keys import flatten
from lmprep_common.messages import printable
from lmprep_common.settings import ToolSettings
from lmprep_common.storage.manifest import MANIFEST, Upstream
from lmprep_common.tokens.finding import Finder, paths_of
from lmprep_common.tokens.token_set import TokenSet

__all__ = ["destination", "drops_of", "measure", "outputs_of", "page"]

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


def outputs_of(settings: ToolSettings) -> list[TokenSet]:
    """Opens the input's token sets. A folder of outputs, such as a sweep leaves, stands for all of them."""
    finder = Finder(settings.tokenizer, settings.dtype)
    token_sets = []
    for given in paths_of(settings.input):
        for path in _outputs_at(given):
            token_sets += finder.all_at(path)
    return token_sets


def page(outputs: list[Measured], drops: DropSamples) -> str:
    """Renders what `measure` gave, side by side."""
    try:
        import jinja2

        from lmprep_common.inspect.plots import plots_of
    except ModuleNotFoundError as error:
        raise UserError(f"The report needs {error.name}: pip install 'lmprep[report]'") from None
    _name(outputs)
    outputs = sorted(outputs, key=lambda output: _by_numbers(output.name))
    template = files("lmprep_common.inspect").joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True).render(
        outputs=outputs,
        lineage=_lineage_of(outputs),
        drops=drops,
        plots=plots_of(outputs),
        settings=_settings_of(outputs),
    )


def _is_in_an_output(path: Path) -> bool:
    """Looks for a manifest, or a job's hidden folder, as far up as a split's files lie below theirs."""
    for folder in path.resolve().parents[:3]:
        if any(folder.glob(f"*{MANIFEST}")) or any(folder.glob(".*lmprep-*")):
            return True
    return False


def _outputs_at(path: str) -> list[str]:
    inner = sorted({str(manifest.parent) for manifest in Path(path).glob(f"*/*{MANIFEST}")})
    return inner if inner and not any(Path(path).glob(f"*{MANIFEST}")) else [path]


def _name(outputs: list[Measured]) -> None:
    """Names each output by its path below the folder that they share."""
    folders = Counter(output.token_set.folder for output in outputs)
    if not folders:
        return
    root = os.path.commonpath(list(folders))
    if len(folders) == 1:
        root = os.path.dirname(root)
    for output in outputs:
        folder = output.token_set.folder
        path = folder if folders[folder] == 1 else output.token_set.path
        name = os.path.relpath(path, root)
        output.name = printable(folder.name if name == "." else name)


def _by_numbers(name: str) -> list[Any]:
    """Gives a key by which a sweep's weight=5 sorts before its weight=10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)", name)
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def _lineage_of(outputs: list[Measured]) -> list[_EarlierJob]:
    """Lists each earlier job once, since a sweep's outputs share them."""
    jobs: dict[str, _EarlierJob] = {}
    for output in outputs:
        manifest = output.token_set.manifest
        for job in manifest.lineage if manifest else []:
            jobs.setdefault(repr(job), _EarlierJob(job, [])).went_into.append(output.name)
    return list(jobs.values())


def _settings_of(outputs: list[Measured]) -> dict[str, list[str]]:
    """Gives each output's value by key: all keys of a single output, and of several those that differ."""
    settings = []
    for output in outputs:
        manifest = output.token_set.manifest
        settings.append(flatten(manifest.settings) if manifest else {})
    shown = {}
    for key in sorted(set().union(*settings)):
        values = [printable(json.dumps(each.get(key), ensure_ascii=False)) for each in settings]
        if len(outputs) == 1 or len(set(values)) > 1:
            shown[key] = values
    return shown
