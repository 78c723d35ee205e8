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
import shlex
from dataclasses import asdict, dataclass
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


def print_groups(groups: dict[str, list[str]]) -> None:
    for label, lines in groups.items():
        for line in lines:
            print(inspecting.printable(f"{label:<12} {line}"))


def summarize(settings: Settings) -> None:
    """In JSON, prints an object, or a list of them if the input holds several sets of tokens."""
    facts = inspecting.summaries(settings)
    if settings.json:
        print(json.dumps(facts[0] if len(facts) == 1 else facts, indent=1))
    else:
        print(inspecting.printable("\n\n".join(map(inspecting.as_text, facts))))


def status(settings: Settings) -> None:
    rows = inspecting.statuses(settings)
    if settings.json:
        print(json.dumps(rows, indent=1, default=vars))
    elif settings.csv:
        print(inspecting.as_csv(rows), end="")
    else:
        print(inspecting.table_text(rows))


def verify(settings: Settings) -> None:
    found = inspecting.verify(
        settings, settings.check_sources, settings.samples, settings.random_seed, settings.workers, settings.source_dir
    )
    if settings.json:
        print(json.dumps(asdict(found), indent=1))
    else:
        print_groups({"ok": found.passed, "not checked": found.unchecked})
        print_groups({"FAILED": found.problems[:50], "to repair": found.repairs})
    if found.problems:
        raise lm.UserError(f"The check failed: {inspecting.printable(found.problems[0])}")


def show(settings: Settings) -> None:
    tokens = inspecting.one_output(settings)
    if settings.step is not None:
        length = settings.sequence_length
        batch = settings.global_batch_size
        if not length or not batch:
            raise lm.UserError("step needs the run's sequence_length and global_batch_size, and its random_seed.")
        passages = inspecting.show.at_step(tokens, settings.step, length, batch, settings.random_seed, settings.context)
    elif settings.token is not None:
        passages = inspecting.show.at_tokens(tokens, inspecting.numbers_in("token", settings.token), settings.context)
    else:
        if settings.document is None:
            numbers = tokens.at_random(settings.count, settings.random_seed)
        else:
            numbers = inspecting.numbers_in("document", settings.document)
        passages = inspecting.show.of_documents(tokens, numbers, settings.context)
    lines = map(json.dumps, passages) if settings.json else inspecting.show.as_text(tokens, passages)
    for line in lines:
        print(line)


def dropped(settings: Settings) -> None:
    for record in inspecting.drops(settings, settings.reason, settings.texts, settings.source_dir):
        print(json.dumps(record) if settings.json else inspecting.dropped.as_text(record))


def compare(settings: Settings) -> None:
    found = inspecting.compare(settings, settings.other)
    if settings.json:
        print(json.dumps(asdict(found), indent=1))
    else:
        print_groups({"same" if found.same else "DIFFERENT": found.data, "because": found.causes[:50]})
        for side in found.first:
            print_groups({"in": [f"{side.output}, from {side.origin}" if side.origin else f"{side.output}: nothing"]})
            print(inspecting.barred(side.text))
    if not found.same:
        raise lm.UserError("The data is not the same.")


def recipe(settings: Settings) -> None:
    files = inspecting.recipe(settings, settings.output_dir)
    command = f"sh {shlex.quote(f'{settings.output_dir}/reproduce.sh')} RAW_FOLDER"
    if settings.json:
        print(json.dumps({"path": settings.output_dir, "files": files, "command": command}, indent=1))
    else:
        print_groups({"wrote": files, "to rebuild": [command]})


def chosen_action(settings: Settings) -> str:
    """Gives `action`. While that is left at its default, a key of another action chooses that one."""
    places = [key for key in ("document", "token", "step") if getattr(settings, key) is not None]
    if len(places) > 1:
        raise lm.UserError(f"Give only one of {' and '.join(places)}.")
    if settings.csv and (settings.json or settings.action not in ("summary", "status")):
        raise lm.UserError("csv=true is for action=status, in place of json=true.")
    if settings.action != "summary":
        return settings.action
    if places:
        return "show"
    if settings.other is not None:
        return "compare"
    if settings.reason is not None:
        return "dropped"
    if settings.csv or inspecting.is_folder_of_jobs(settings):
        return "status"
    return "summary"


def inspect(settings: Settings) -> None:
    actions = {
        "summary": summarize,
        "status": status,
        "verify": verify,
        "show": show,
        "dropped": dropped,
        "compare": compare,
        "recipe": recipe,
    }
    actions[chosen_action(settings)](settings)


def main() -> None:
    lm.tool(Settings, inspect)


if __name__ == "__main__":
    main()
