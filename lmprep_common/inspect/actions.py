"""The actions of inspect_tokens.py. Each gives data; the script prints it."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from lmprep_common import UserError
from lmprep_common.inspect import dropped, show, summary
from lmprep_common.inspect.summary import as_text
from lmprep_common.inspect.verify import Findings, check_contents, check_files, repair_of
from lmprep_common.inspect.verify_sources import SourceCheck
from lmprep_common.messages import printable
from lmprep_common.run.pool import usable_cpus
from lmprep_common.settings import ToolSettings
from lmprep_common.tokens.documents import Documents, paths_of
from lmprep_common.tokens.finished import Unfinished, find_stream, find_streams

__all__ = ["as_text", "dropped", "drops", "numbers_in", "one_output", "printable", "show", "summaries", "verify"]


def summaries(settings: ToolSettings) -> list[dict[str, Any]]:
    facts = []
    for path in paths_of(settings.input):
        try:
            facts += [
                summary.of_finished(Documents(stream, settings.tokenizer))
                for stream in find_streams(path, settings.dtype)
            ]
        except Unfinished as unfinished:
            facts.append(summary.of_unfinished(unfinished.work))
    return facts


def verify(settings: ToolSettings, check_sources: bool, samples: int, seed: int, workers: int | None) -> Findings:
    findings = Findings()
    streams = [stream for path in paths_of(settings.input) for stream in find_streams(path, settings.dtype)]
    for _, group in groupby(streams, lambda stream: stream.manifest_path or stream.path):
        outputs = [Documents(stream, settings.tokenizer) for stream in group]
        manifest_path, earlier_problems = outputs[0].stream.manifest_path, len(findings.problems)
        try:
            if manifest_path:
                check_files(manifest_path, findings)
            if len(findings.problems) > earlier_problems:
                findings.unchecked.append("the contents of the damaged output")
                continue
            for documents in outputs:
                check_contents(documents, findings)
            if manifest_path and check_sources:
                SourceCheck(outputs, samples, seed, usable_cpus() if workers is None else workers).run(findings)
            elif manifest_path:
                findings.unchecked.append("the sources: check_sources=false")
        except UserError as error:
            findings.problems.append(str(error))
        if manifest_path and len(findings.problems) > earlier_problems:
            findings.repairs.append(repair_of(manifest_path))
    return findings


def drops(settings: ToolSettings) -> Iterator[dropped.Record]:
    streams = [stream for path in paths_of(settings.input) for stream in find_streams(path, settings.dtype)]
    return (record for job in dropped.with_upstream(streams) for record in dropped.records_of(job))


def numbers_in(key: str, given: Any) -> list[int]:
    numbers = given if isinstance(given, list) else [given]
    if not numbers or not all(str(n).isdecimal() or (isinstance(n, float) and n.is_integer()) for n in numbers):
        raise UserError(f"{key}={given} must be a number from 0, or a [list,of,them].")
    return list(map(int, numbers))


def one_output(settings: ToolSettings) -> Documents:
    path, *others = paths_of(settings.input)
    if others:
        raise UserError("This action takes one input.")
    return Documents(find_stream(path, settings.dtype), settings.tokenizer)
