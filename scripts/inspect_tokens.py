"""Is an output whole, and what is in it?

    python scripts/inspect_tokens.py input=DIR                          counts, and the line for the trainer
    python scripts/inspect_tokens.py input=DIR action=verify            against its checksums and its source text
    python scripts/inspect_tokens.py input=DIR action=show token=12345  the text there, and its source line
    python scripts/inspect_tokens.py input=DIR action=dropped           every document left out, and why

Other tools' Megatron, HDF5 and .npy files work too, as far as their contents allow: give tokenizer.path to decode.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

import lmprep_common.api as lm
from lmprep_common.api import inspecting


@dataclass(kw_only=True)
class Settings(lm.ToolSettings):
    action: str = lm.one_of("summary", "verify", "show", "dropped", default="summary")  # Or verify, show, dropped.
    json: bool = False  # Print JSON, for programs. show and dropped print one object a line.
    samples: int = lm.at_least(0, 100)  # verify: how many documents to tokenize again from their source.
    check_sources: bool = True  # verify: read the source files again. false checks only the token files.
    workers: int | None = lm.at_least(0, None)  # verify: worker processes; null for the CPUs this job may use.
    source_dir: str | None = None  # verify, dropped: the folder that the source files have moved to.
    reason: list[str] | None = None  # dropped: only those left out for this reason, or for a [list] of them.
    texts: bool = True  # dropped: read each document's text back from its source file.
    document: Any = None  # show: this document, counting from 0, or a [list] of them; null for some at random.
    token: Any = None  # show: the text around this offset, counting from 0 across the files, or a [list] of them.
    step: int | None = lm.at_least(0, None)  # show: what GlobalBatchSampler gave at this step, counting from 0.
    sequence_length: int | None = lm.at_least(1, None)  # For step: as given to TokenDataset.
    global_batch_size: int | None = lm.at_least(1, None)  # For step: as given to GlobalBatchSampler.
    count: int = lm.at_least(1, 3)  # show: how many documents at random.
    context: int = lm.at_least(1, 200)  # show: the most tokens at each end of a document, or on each side of `token`.
    random_seed: int = 0  # Seeds the choice of documents. For step: the sampler's seed.


def summarize(settings: Settings) -> None:
    """In JSON: an object, or a list of them if the input holds several sets of tokens."""
    facts = inspecting.summaries(settings)
    if settings.json:
        print(json.dumps(facts if len(facts) > 1 else facts[0], indent=1))
    else:
        print(inspecting.printable("\n\n".join(map(inspecting.as_text, facts))))


def verify(settings: Settings) -> None:
    found = inspecting.verify(
        settings, settings.check_sources, settings.samples, settings.random_seed, settings.workers, settings.source_dir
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
    documents, context, seed = inspecting.one_output(settings), settings.context, settings.random_seed
    if settings.step is not None:
        if not (settings.sequence_length and settings.global_batch_size):
            raise lm.UserError("step needs the run's sequence_length and global_batch_size, and its random_seed.")
        sizes = settings.sequence_length, settings.global_batch_size
        passages = inspecting.show.at_step(documents, settings.step, *sizes, seed, context)
    elif settings.token is not None:
        passages = inspecting.show.at_tokens(documents, inspecting.numbers_in("token", settings.token), context)
    else:
        given = documents.at_random(settings.count, seed) if settings.document is None else settings.document
        passages = inspecting.show.of_documents(documents, inspecting.numbers_in("document", given), context)
    for line in map(json.dumps, passages) if settings.json else inspecting.show.as_text(documents, passages):
        print(line)


def dropped(settings: Settings) -> None:
    for record in inspecting.drops(settings, settings.reason, settings.texts, settings.source_dir):
        print(json.dumps(record) if settings.json else inspecting.dropped.as_text(record))


def inspect(settings: Settings) -> None:
    places = [key for key in ("document", "token", "step") if getattr(settings, key) is not None]
    if len(places) > 1:
        raise lm.UserError(f"Give only one of {' and '.join(places)}.")
    action = "show" if places and settings.action == "summary" else settings.action
    {"summary": summarize, "verify": verify, "show": show, "dropped": dropped}[action](settings)


def main() -> None:
    lm.tool(Settings, inspect)


if __name__ == "__main__":
    main()
