"""The actions of inspect_tokens.py, which knows this module as `inspecting`. Each gives data; the script prints it."""

import os
from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any

from lmprep_common import UserError
from lmprep_common.inspect import dropped, show, summary
from lmprep_common.inspect.findings import Findings
from lmprep_common.inspect.history import with_upstream
from lmprep_common.inspect.source_texts import SourceTexts
from lmprep_common.inspect.summary import Facts, as_text
from lmprep_common.inspect.verify import check_contents, check_files, repair_of
from lmprep_common.inspect.verify_sources import SourceCheck, SourceCheckOptions
from lmprep_common.messages import printable, some_of
from lmprep_common.run.pool import usable_cpus
from lmprep_common.run.status import statuses_in
from lmprep_common.settings import ToolSettings
from lmprep_common.tokens.finding import Finder, UnfinishedError, paths_of
from lmprep_common.tokens.own import OwnTokenSet
from lmprep_common.tokens.token_set import TokenSet

__all__ = ["as_text", "dropped", "drops", "numbers_in", "one_output", "printable", "show", "summaries", "verify"]


def summaries(settings: ToolSettings) -> list[Facts]:
    """Describes each token set, or unfinished job, that the input names."""
    finder = Finder(settings.tokenizer, settings.dtype)
    facts = []
    for path in paths_of(settings.input):
        try:
            facts += map(summary.of_finished, finder.all_at(path))
        except UnfinishedError as unfinished:
            facts += map(summary.of_unfinished, statuses_in([unfinished.folder]))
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
    token_sets = _token_sets(settings)
    ours = [token_set for token_set in token_sets if isinstance(token_set, OwnTokenSet)]
    for _, of_one_job in groupby(ours, lambda token_set: token_set.manifest_path):
        _verify_output(list(of_one_job), options, findings)
    for token_set in token_sets:
        if not token_set.is_ours:
            with findings.catching_errors():
                check_contents(token_set, findings)
    return findings


def drops(
    settings: ToolSettings,
    reasons: Collection[str] | None = None,
    with_texts: bool = False,
    source_dir: str | None = None,
) -> Iterator[dropped.DroppedDocument | dropped.Note]:
    """Yields what the input's jobs left out, the earliest job first. With `reasons`, only what went for those."""
    history = with_upstream(_token_sets(settings))
    known = set().union(*map(dropped.reasons_of, history))
    for reason in reasons or ():
        if reason not in known:
            choices = f"The reasons are: {some_of(sorted(known), 20)}." if known else "Nothing was dropped at all."
            raise UserError(f"Nothing was dropped for the reason {reason!r}. {choices}")
    texts = SourceTexts(history, source_dir) if with_texts else None
    for job in history:
        yield from dropped.drops_of(job, reasons, texts)


def numbers_in(key: str, given: Any) -> list[int]:
    """Reads the value of a key that takes a whole number or a list of them."""
    values = given if isinstance(given, list) else [given]
    if not values or not all(map(_is_whole_number, values)):
        raise UserError(f"{key}={given} must be a number from 0, or a [list,of,them].")
    return [int(value) for value in values]


def one_output(settings: ToolSettings) -> TokenSet:
    """Opens the input, which must be a single token set."""
    path, *others = paths_of(settings.input)
    if others:
        raise UserError("This action takes one input.")
    return Finder(settings.tokenizer, settings.dtype).one_at(path)


def _token_sets(settings: ToolSettings) -> list[TokenSet]:
    finder = Finder(settings.tokenizer, settings.dtype)
    return [token_set for path in paths_of(settings.input) for token_set in finder.all_at(path)]


def _verify_output(token_sets: list[OwnTokenSet], options: SourceCheckOptions | None, findings: Findings) -> None:
    """Checks the sets of one job. Without `options`, their sources are left out."""
    problems_before = len(findings.problems)
    with findings.catching_errors():
        check_files(token_sets, findings)
        if len(findings.problems) > problems_before:
            findings.unchecked.append("the contents of the damaged output")
        else:
            for token_set in token_sets:
                check_contents(token_set, findings)
            if options:
                SourceCheck(token_sets, options, findings).run()
            else:
                findings.unchecked.append("the sources: check_sources=false")
    if len(findings.problems) > problems_before:
        findings.repairs.append(repair_of(token_sets[0]))


def _is_whole_number(value: Any) -> bool:
    return str(value).isdecimal() or (isinstance(value, float) and value.is_integer())
