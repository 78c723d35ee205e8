"""Is an output whole, and what is in it?

    python scripts/inspect_tokens.py input=DIR                          counts, and the line for the trainer
    python scripts/inspect_tokens.py input=DIR action=verify            against its checksums and its source text
    python scripts/inspect_tokens.py input=DIR action=show token=12345  the text there, and its source line

Other tools' Megatron, HDF5 and .npy files work too, as far as their contents allow: give tokenizer.path to decode.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

import lmprep_common.api as lm
from lmprep_common.api import inspecting


@dataclass(kw_only=True)
class Settings(lm.ToolSettings):
    action: str = lm.one_of("summary", "verify", "show", default="summary")  # summary, verify or show.
    json: bool = False  # summary and verify: print JSON, for programs.
    samples: int = lm.at_least(0, 100)  # verify: how many documents to tokenize again from their source.
    check_sources: bool = True  # verify: read the source files again. false checks only the token files.
    workers: int | None = lm.at_least(0, None)  # verify: worker processes; null for the CPUs this job may use.
    document: Any = None  # show: this document, counting from 0, or a [list] of them; null for some at random.
    token: int | None = None  # show: the text around this offset in the tokens, counting from 0 across the files.
    count: int = lm.at_least(1, 3)  # show: how many documents at random.
    # show: the most tokens to print at each end of a document, or on each side of `token`.
    context: int = lm.at_least(1, 200)
    random_seed: int = 0  # Seeds the choice of documents.


def summarize(settings: Settings) -> None:
    """In JSON: an object, or a list of them if the input holds several sets of tokens."""
    facts = inspecting.summaries(settings)
    if settings.json:
        print(json.dumps(facts if len(facts) > 1 else facts[0], indent=1))
    else:
        print(inspecting.printable("\n\n".join(map(inspecting.as_text, facts))))


def verify(settings: Settings) -> None:
    found = inspecting.verify(
        settings, settings.check_sources, settings.samples, settings.random_seed, settings.workers
    )
    if settings.json:
        print(json.dumps(asdict(found), indent=1))
    else:
        groups = {"ok": found.passed, "not checked": found.unchecked, "FAILED": found.problems[:50]}
        groups["to repair"] = found.repairs
        print(inspecting.printable("\n".join(f"{label:<12} {line}" for label in groups for line in groups[label])))
    if found.problems:
        raise lm.UserError(f"The check failed: {inspecting.printable(found.problems[0])}")


def show(settings: Settings) -> None:
    documents = inspecting.one_output(settings)
    if settings.token is not None:
        print(inspecting.show_token(documents, settings.token, settings.context))
        return
    given = settings.document if isinstance(settings.document, list) else [settings.document]
    if settings.document is None:
        given = documents.at_random(settings.count, settings.random_seed)
    if not all(str(number).isdecimal() for number in given):
        raise lm.UserError(f"document={settings.document} must be a number from 0, or a [list,of,them].")
    print(inspecting.show_documents(documents, list(map(int, given)), settings.context))


def inspect(settings: Settings) -> None:
    is_show = settings.action == "summary" and (settings.token is not None or settings.document is not None)
    {"summary": summarize, "verify": verify, "show": show}["show" if is_show else settings.action](settings)


def main() -> None:
    lm.tool(Settings, inspect)


if __name__ == "__main__":
    main()
