"""The actions of inspect_tokens.py, which knows this module as `inspecting`. Each gives data; the script prints it."""

import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from lmprep_common import UserError
from lmprep_common.inspect import dropped, show, summary
from lmprep_common.inspect.compare import Comparison, of_outputs, with_recipe
from lmprep_common.inspect.findings import Findings
from lmprep_common.inspect.history import with_upstream
from lmprep_common.inspect.opening import sets_at
from lmprep_common.inspect.recipe import WrittenRecipe, write_recipe
from lmprep_common.inspect.recipe_file import recipe_at
from lmprep_common.inspect.show import numbers_in
from lmprep_common.inspect.source_texts import SourceTexts
from lmprep_common.inspect.status import as_csv, holds_only_other_jobs, jobs_at
from lmprep_common.inspect.summary import Facts, as_text
from lmprep_common.inspect.verify import check_contents, check_files, repair_of
from lmprep_common.inspect.verify_sources import SourceCheck, SourceCheckOptions
from lmprep_common.messages import printable, some_of
from lmprep_common.run.pool import usable_cpus
from lmprep_common.settings import ToolSettings
from lmprep_common.status.jobs import State, statuses_in
from lmprep_common.status.table import StatusRow, rows_of, table_text
from lmprep_common.storage.manifest import JobKind
from lmprep_common.tokens.document_set import DocumentSet
from lmprep_common.tokens.finding import Finder, UnfinishedError, paths_of
from lmprep_common.tokens.own_set import OwnSet

__all__ = [
    "DocumentSet",
    "as_csv",
    "as_text",
    "compare",
    "dropped",
    "drops",
    "is_folder_of_jobs",
    "numbers_in",
    "one_output",
    "printable",
    "recipe",
    "show",
    "statuses",
    "summaries",
    "table_text",
    "token_sets_of",
    "verify",
]


def is_folder_of_jobs(settings: ToolSettings) -> bool:
    """Tells whether the input names a folder that is no job's own, but has jobs below it, as a sweep's has."""
    return any(map(holds_only_other_jobs, paths_of(settings.input)))


def statuses(settings: ToolSettings) -> list[StatusRow]:
    """Gives a row for each job in or below the input."""
    paths = paths_of(settings.input)
    jobs = jobs_at(paths)
    if not jobs:
        raise UserError(f"There is no job in or below {some_of(paths)}. Name the folder of an output or of a sweep.")
    return rows_of(jobs)


def summaries(settings: ToolSettings) -> list[Facts]:
    """Describes each token set, or unfinished job, that the input names."""
    finder = Finder(settings.tokenizer, settings.dtype)
    facts: list[Facts] = []
    for path in _job_paths(settings.input):
        try:
            facts += map(summary.of_finished, sets_at(finder, path))
        except UnfinishedError as unfinished:
            for job in statuses_in([unfinished.folder]):
                if job.state is State.FINISHED:
                    facts += map(summary.of_finished, sets_at(finder, job.manifest_path))
                else:
                    facts.append(summary.of_unfinished(job))
    return facts


def verify(
    settings: ToolSettings,
    check_sources: bool,
    samples: int,
    seed: int,
    workers: int | None,
    source_dir: str | None = None,
) -> Findings:
    """Checks each output that the input names. `source_dir` is the folder that its sources have moved to."""
    if source_dir is not None and not os.path.isdir(os.path.expanduser(source_dir)):
        raise UserError(f"source_dir={source_dir} is not a folder.")
    options = None
    if check_sources:
        workers = usable_cpus() if workers is None else workers
        options = SourceCheckOptions(samples=samples, seed=seed, workers=workers, source_dir=source_dir)
    findings = Findings()
    finder = Finder(settings.tokenizer, settings.dtype)
    document_sets: list[DocumentSet] = []
    for path in _job_paths(settings.input):
        try:
            document_sets += sets_at(finder, path)
        except UnfinishedError as error:  # the other points of a sweep are still checked
            findings.problems.append(str(error))
    ours = [document_set for document_set in document_sets if isinstance(document_set, OwnSet)]
    for _, of_one_job in groupby(ours, lambda document_set: document_set.manifest_path):
        _verify_output(list(of_one_job), options, findings)
    for document_set in document_sets:
        if not document_set.manifest:
            with findings.catching_errors():
                check_contents(document_set, findings)
    return findings


def drops(
    settings: ToolSettings,
    reason: Any = None,
    with_texts: bool = False,
    source_dir: str | None = None,
) -> Iterator[dropped.DroppedDocument | dropped.Note]:
    """Yields what the input's jobs left out, the earliest job first. `reason` is one to choose by, or a list."""
    reasons = None
    if reason is not None:
        reasons = [str(each) for each in (reason if isinstance(reason, list) else [reason])]
    history = with_upstream(_document_sets(settings))
    known = set().union(*map(dropped.reasons_of, history))
    for each in reasons or ():
        if each not in known:
            choices = f"The reasons are: {some_of(sorted(known), 20)}." if known else "Nothing was dropped at all."
            raise UserError(f"Nothing was dropped for the reason {each!r}. {choices}")
    texts = SourceTexts(history, source_dir) if with_texts else None
    for job in history:
        yield from dropped.drops_of(job, reasons, texts)


def compare(settings: ToolSettings, other: str | None) -> Comparison:
    """Compares the input with another output, or with the checksums in a recipe's folder."""
    if other is None:
        raise UserError("action=compare needs other=, the folder of another output or of a recipe.")
    ours = token_sets_of(settings)
    other_path = Path(other).expanduser()
    recipe_path = recipe_at(other_path)
    if recipe_path:
        return with_recipe(_with_manifest(ours), recipe_path)
    return of_outputs(ours, sets_at(Finder(settings.tokenizer, settings.dtype), other_path))


def recipe(settings: ToolSettings, output_dir: str | None) -> WrittenRecipe:
    """Writes all that is needed to make the input again into `output_dir`."""
    if output_dir is None:
        raise UserError("action=recipe needs output_dir=, the folder to write it to.")
    return write_recipe(_with_manifest(token_sets_of(settings)), Path(output_dir).expanduser())


def one_output(settings: ToolSettings) -> DocumentSet:
    """Opens the input, which must be a single token set."""
    found = token_sets_of(settings)
    if len(found) > 1:
        names = ", ".join(each.path for each in found)
        raise UserError(f"{_one_path(settings)} holds several sets of tokens. Name one: {names}.")
    return found[0]


def token_sets_of(settings: ToolSettings) -> list[DocumentSet]:
    """Opens the input, which must be one output, and gives each of its token sets."""
    return sets_at(Finder(settings.tokenizer, settings.dtype), _one_path(settings))


def _one_path(settings: ToolSettings) -> str:
    paths = _job_paths(settings.input)
    if len(paths) != 1:
        raise UserError(f"This action takes one output. Name one of: {some_of(paths)}.")
    return paths[0]


def _with_manifest(document_sets: list[DocumentSet]) -> OwnSet:
    """Gives the first of the sets, which must all be of one job of ours."""
    first = document_sets[0]
    if not isinstance(first, OwnSet):
        raise UserError(f"{first.path} has no manifest of its own, so nothing is known of how it was made.")
    manifests = sorted({str(each.manifest_path) for each in document_sets if isinstance(each, OwnSet)})
    if len(manifests) > 1:
        raise UserError(f"{first.folder} holds several jobs. Name one: {some_of(manifests)}.")
    return first


def _job_paths(given: Any) -> list[str]:
    """Gives the paths that `input` names. A folder of jobs stands for the folder of each."""
    paths = []
    for path in paths_of(given):
        if holds_only_other_jobs(path):
            paths += [str(job.folder) for job in jobs_at([path])]
        else:
            paths.append(path)
    return list(dict.fromkeys(paths))


def _document_sets(settings: ToolSettings) -> list[DocumentSet]:
    finder = Finder(settings.tokenizer, settings.dtype)
    return [document_set for path in _job_paths(settings.input) for document_set in sets_at(finder, path)]


def _verify_output(document_sets: list[OwnSet], options: SourceCheckOptions | None, findings: Findings) -> None:
    """Checks the sets of one job. Without `options`, their sources are left out."""
    problems_before = len(findings.problems)
    changed_sources = 0
    with findings.catching_errors():
        check_files(document_sets, findings)
        if len(findings.problems) > problems_before:
            findings.unchecked.append("the contents of the damaged output")
        else:
            for document_set in document_sets:
                with findings.about(document_set):
                    check_contents(document_set, findings)
            if options:
                changed_sources = SourceCheck(document_sets, options, findings).run()
            else:
                findings.unchecked.append("the sources: check_sources=false")
    if document_sets[0].manifest.kind is JobKind.EXPORT:
        problems_before += changed_sources  # running an export again would not read them
    if len(findings.problems) > problems_before:
        findings.repairs.append(repair_of(document_sets[0]))
