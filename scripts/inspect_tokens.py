"""Is an output whole, and what is in it?

    python scripts/inspect_tokens.py input=DIR                          counts, and the line for the trainer
    python scripts/inspect_tokens.py input=DIR action=verify            against its checksums and its source text
    python scripts/inspect_tokens.py input=DIR action=show token=12345  the text there, and its source line

Other tools' Megatron, HDF5 and .npy files work too, as far as their contents allow: give tokenizer.path to decode.
"""

import json
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from lmprep_common import UserError
from lmprep_common.command.main import run_tool
from lmprep_common.formats.finished import Unfinished, find_stream, find_streams
from lmprep_common.running.output import Script
from lmprep_common.running.pool import usable_cpus
from lmprep_common.scripts.tools import summary
from lmprep_common.scripts.tools.documents import Documents, paths_of
from lmprep_common.scripts.tools.show import show_documents, show_token
from lmprep_common.scripts.tools.verify import Findings, check_contents, check_files
from lmprep_common.scripts.tools.verify_sources import SourceCheck
from lmprep_common.settings import ToolSettings, at_least, one_of
from lmprep_common.words import printable


@dataclass(kw_only=True)
class Settings(ToolSettings):
    """The defaults of these are in conf/inspect_tokens.yaml."""

    json: bool
    check_sources: bool
    document: Any
    token: int | None
    random_seed: int
    action: str = one_of("summary", "verify", "show")
    samples: int = at_least(0)
    workers: int | None = at_least(0)
    count: int = at_least(1)
    context: int = at_least(1)


def summarize(settings: Settings) -> None:
    """In JSON: an object, or a list of them if the input holds several sets of tokens."""
    facts = []
    for path in paths_of(settings.input):
        try:
            facts += [summary.of_finished(Documents(stream, settings.tokenizer)) for stream in find_streams(path)]
        except Unfinished as unfinished:
            facts.append(summary.of_unfinished(unfinished.work))
    if settings.json:
        print(json.dumps(facts if len(facts) > 1 else facts[0], indent=1))
    else:
        print(printable("\n\n".join(map(summary.as_text, facts))))


def verify(settings: Settings) -> None:
    findings = Findings()
    streams = [stream for path in paths_of(settings.input) for stream in find_streams(path)]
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
            if manifest_path and settings.check_sources:
                workers = usable_cpus() if settings.workers is None else settings.workers
                SourceCheck(outputs, settings.samples, settings.random_seed, workers).run(findings)
            elif manifest_path:
                findings.unchecked.append("the sources: check_sources=false")
        except UserError as error:
            findings.problems.append(str(error))
    if settings.json:
        print(json.dumps(asdict(findings), indent=1))
    else:
        labelled = {"ok": findings.passed, "not checked": findings.unchecked, "FAILED": findings.problems[:50]}
        print(printable("\n".join(f"{label:<12} {line}" for label, lines in labelled.items() for line in lines)))
    if findings.problems:
        raise UserError(f"The check failed: {printable(findings.problems[0])}")


def show(settings: Settings) -> None:
    path, *others = paths_of(settings.input)
    if others:
        raise UserError("action=show takes one input.")
    documents = Documents(find_stream(path), settings.tokenizer)
    if settings.token is not None:
        print(show_token(documents, settings.token, settings.context))
    elif settings.document is None:
        print(show_documents(documents, documents.at_random(settings.count, settings.random_seed), settings.context))
    else:
        given = settings.document if isinstance(settings.document, list) else [settings.document]
        if not all(str(number).isdecimal() for number in given):
            raise UserError(f"document={settings.document} must be a number from 0, or a [list,of,them].")
        print(show_documents(documents, list(map(int, given)), settings.context))


def inspect(settings: Settings, script: Script) -> None:
    is_show = settings.action == "summary" and (settings.token is not None or settings.document is not None)
    {"summary": summarize, "verify": verify, "show": show}["show" if is_show else settings.action](settings)


def main() -> None:
    run_tool("inspect_tokens", Settings, inspect)


if __name__ == "__main__":
    main()
