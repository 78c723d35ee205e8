"""Is an output whole, what is in it, and how was it made?

    python scripts/inspect_tokens.py input=DIR                             counts, and the line for the trainer
    python scripts/inspect_tokens.py input=SWEEP_DIR                       a row for each job below it, with its state
    python scripts/inspect_tokens.py input=DIR action=verify               against its checksums and its source text
    python scripts/inspect_tokens.py input=DIR action=show token=12345     the text there, and its source line
    python scripts/inspect_tokens.py input=DIR action=dropped              every document left out, and why
    python scripts/inspect_tokens.py input=DIR action=compare other=DIR2   whether they hold the same data, and why not
    python scripts/inspect_tokens.py input=DIR action=recipe output_dir=R  all that is needed to make it again

Other tools' Megatron, HDF5 and .npy files work too, as far as their contents allow: give tokenizer.path to decode.
"""

import json
from dataclasses import dataclass
from typing import Any

import lmprep_common.api as lm
from lmprep_common.api import inspecting


@dataclass(kw_only=True)
class Settings(lm.ToolSettings):
    # summary, status, verify, show, dropped, compare or recipe. For a folder of jobs, summary is status.
    action: str = lm.one_of("summary", "status", "verify", "show", "dropped", "compare", "recipe", default="summary")
    json: bool = False  # Print JSON, for programs. show and dropped print one object a line.
    csv: bool = False  # status: print CSV, for a spreadsheet.
    samples: int = lm.at_least(0, 100)  # verify: how many documents to tokenize again from their source.
    check_sources: bool = True  # verify: read the source files again. false checks only the token files.
    workers: int | None = lm.at_least(0, None)  # verify: worker processes; null for the CPUs this job may use.
    source_dir: str | None = None  # verify, dropped: the folder that the source files have moved to.
    document: Any = None  # show: this document, counting from 0, or a [list] of them; null for some at random.
    token: Any = None  # show: the text around this offset, counting from 0 across the files, or a [list] of them.
    step: int | None = lm.at_least(0, None)  # show: what GlobalBatchSampler gave at this step, counting from 0.
    sequence_length: int | None = lm.at_least(1, None)  # For step: as given to TokenDataset.
    global_batch_size: int | None = lm.at_least(1, None)  # For step: as given to GlobalBatchSampler.
    count: int = lm.at_least(1, 3)  # show: how many documents at random.
    context: int = lm.at_least(1, 200)  # show: the most tokens at each end of a document, or on each side of `token`.
    random_seed: int = 0  # Seeds the choice of documents. For step: the sampler's seed.
    reason: Any = None  # dropped: only the documents left out for this reason, or for one of a [list].
    texts: bool = True  # dropped: read each document's text back from its source file.
    other: str | None = None  # compare: the second output, or a recipe's folder.
    output_dir: str | None = None  # recipe: the folder to write, which must be new or empty.


def summary(settings: Settings) -> None:
    if inspecting.is_folder_of_jobs(settings):
        status(settings)
        return
    facts = inspecting.summaries(settings)  # of each set of tokens
    text = "\n\n".join(map(inspecting.as_text, facts))
    print(as_json(facts[0] if len(facts) == 1 else facts) if settings.json else text)


def status(settings: Settings) -> None:
    rows = inspecting.statuses(settings)
    if settings.csv:
        print(inspecting.as_csv(rows), end="")
    else:
        print(as_json(rows) if settings.json else inspecting.table_text(rows))


def verify(settings: Settings) -> None:
    found = inspecting.verify(
        settings, settings.check_sources, settings.samples, settings.random_seed, settings.workers, settings.source_dir
    )
    print(as_json(found) if settings.json else found)
    if found.problems:
        raise lm.UserError(f"The check failed: {found.problems[0]}")


def show(settings: Settings) -> None:
    token_sets = [inspecting.one_output(settings)] if names_a_place(settings) else inspecting.token_sets_of(settings)
    for tokens in token_sets:
        if len(token_sets) > 1 and not settings.json:
            print(inspecting.printable(f"{tokens.path}:"))
        show_passages(tokens, settings)


def show_passages(tokens: inspecting.DocumentSet, settings: Settings) -> None:
    passages = inspecting.show.passages_at(
        tokens,
        document=settings.document,
        token=settings.token,
        step=settings.step,
        sequence_length=settings.sequence_length,
        global_batch_size=settings.global_batch_size,
        count=settings.count,
        seed=settings.random_seed,
        context=settings.context,
    )
    for line in map(json.dumps, passages) if settings.json else inspecting.show.as_text(tokens, passages):
        print(line)


def dropped(settings: Settings) -> None:
    for record in inspecting.drops(settings, settings.reason, settings.texts, settings.source_dir):
        print(json.dumps(record) if settings.json else inspecting.dropped.as_text(record))


def compare(settings: Settings) -> None:
    found = inspecting.compare(settings, settings.other)
    print(as_json(found) if settings.json else found)
    if not found.same:
        raise lm.UserError("The data is not the same.")


def recipe(settings: Settings) -> None:
    written = inspecting.recipe(settings, settings.output_dir)
    print(as_json(written) if settings.json else written)


def names_a_place(settings: Settings) -> bool:
    return any(place is not None for place in (settings.document, settings.token, settings.step))


def as_json(result: Any) -> str:
    return json.dumps(result, indent=1, default=vars)


def inspect(settings: Settings) -> None:
    if settings.other is not None and settings.action != "compare":  # or exit status 0 would pass for "the same"
        raise lm.UserError("other= needs action=compare.")
    actions = {action.__name__: action for action in (summary, status, verify, show, dropped, compare, recipe)}
    if names_a_place(settings):
        actions["summary"] = show
    elif settings.csv:
        actions["summary"] = status
    actions[settings.action](settings)


def main() -> None:
    lm.tool(Settings, inspect)


if __name__ == "__main__":
    main()
