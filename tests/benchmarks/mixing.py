"""Decontaminating and mixing. Each function yields the rows of a table."""

import json
import random
import shutil

from measure import measure
from scale import one_liners
from workspace import baseline, megabytes_of, require, script


def evaluation_items(texts, count, planted):
    """Of 50 words. A few are passages of the corpus; the others are its words at random, and match nothing."""
    rng = random.Random(0)
    words = " ".join(texts[::20]).split()
    items = [rng.choices(words, k=50) for _ in range(count - planted)]
    items += [text.split()[20:70] for text in rng.choices(texts, k=planted)]
    return [json.dumps({"text": " ".join(item)}).encode() + b"\n" for item in items]


def decontaminate(space):
    space.write("in.jsonl", space.lines, space.options.repeat)
    space.write("items.jsonl", evaluation_items(space.texts, 100_000, len(space.texts) // 100))
    job = "prepare_megatron", "input=in.jsonl"
    plain, checked = space.compare(
        plain=script(*job, "output_dir=plain"), checked=script(*job, "decontaminate=items.jsonl", "output_dir=checked")
    )
    require("contaminated" in checked.printed, "nothing was dropped")
    speed = space.megabytes * space.options.repeat / checked.seconds
    yield "Job, with 100,000 items", "Seconds", "Ratio", "MB a second", "Largest process, MB"
    for name, taken in (("Tokenizing", plain), ("Decontaminating and tokenizing", checked)):
        ratio = taken.seconds / plain.seconds
        rate = speed * checked.seconds / taken.seconds
        yield name, f"{taken.seconds:.1f}", f"{ratio:.2f}", f"{rate:.0f}", round(taken.process_mb)
    if python := space.options.datatrove:  # which is charged for neither its index nor its start
        step = space.every_nth(10)
        for number in range(2):
            space.write(f"some/{number}.jsonl", space.lines[::step][number::2])
            space.write(f"few/{number}.jsonl", [b'{"text": "Hello."}\n'])
        measure(baseline("datatrove_index", "items.jsonl", "index", python=python), folder=space.folder)
        theirs, start = space.compare(
            1,
            theirs=baseline("datatrove_filter", "some", "index", "theirs", python=python),
            start=baseline("datatrove_filter", "few", "index", "start", python=python),
        )
        rate = megabytes_of(space.texts[::step]) / (theirs.seconds - start.seconds)
        yield "datatrove's filter alone", "", f"{speed / rate:.0f} times ours", f"{rate:.2f}", round(theirs.process_mb)


def mix(space):
    """Beside a shuffled export of the same documents."""
    sources = range(100)
    space.write("in.jsonl", one_liners(200_000))
    measure(script("prepare_megatron", "input=in.jsonl", "output_dir=tokens/0"), folder=space.folder)
    for source in sources[1:]:  # without dedup, equal sources are as much work as any
        shutil.copytree(space.folder / "tokens/0", space.folder / f"tokens/{source}")
    keys = {"input": "tokens/{}".format, "weight": lambda source: 100 + source, "max_epochs": lambda _: 2}
    given = [f"sources.s{source}.{key}={value(source)}" for source in sources for key, value in keys.items()]
    exporting = script("export_tokens", "input=tokens/*", "format=megatron", "shuffle=true")
    total = sum(file.stat().st_size // 2 for file in space.folder.glob("tokens/*/*.bin"))
    export, mixed = space.compare(
        1,
        export=(*exporting, "output_dir=export"),
        mixed=script("mix_tokens", *given, f"total_tokens={total}", "output_dir=mixed"),
    )
    require("repeated" in mixed.printed, "nothing was repeated")
    yield "20 million documents from 100 sources", "Seconds", "Ratio", "Largest process, MB"
    for name, taken in (("Shuffled export", export), ("Shuffled mix", mixed)):
        yield name, f"{taken.seconds:.1f}", f"{taken.seconds / export.seconds:.2f}", round(taken.process_mb)
