"""Removing near-duplicates. `against_datatrove`, `at_scale` and `chances` yield the rows of a table.

Run by itself, in an environment with datatrove, this file is datatrove's side: near_duplicates.py INPUT OUTPUT
"""

import json
import os
import random
import shutil
import sys
from itertools import pairwise

import numpy as np

THRESHOLD = 0.8
SLICE_MEGABYTES = 10
SCALE_DOCUMENTS = int(os.environ.get("LMPREP_BENCH_DOCUMENTS", 1_000_000))  # and ten times as many
SCALE_WORDS = 60
PLANTED_PAIRS = 8000


def against_datatrove(space):
    from measure import measure
    from workspace import megabytes_of, script

    def ours(source, output):
        return script(
            "export_tokens", f"input={source}", "format=megatron", f"near_dedup={THRESHOLD}", f"output_dir={output}"
        )

    space.write("in.jsonl", space.lines)  # once: a repeat would be all duplicates
    tokenizing, export = space.compare(
        tokens=script("prepare_megatron", "input=in.jsonl", "special_tokens=text", "output_dir=tokens"),
        export=ours("tokens", "export"),
    )
    rates = {
        "export": space.megabytes / export.seconds,
        "both": space.megabytes / (export.seconds + tokenizing.seconds),
    }
    their_rate = None
    if space.options.datatrove:
        texts = _slice_with_its_duplicates(space, _removed_lines(space.folder / "export"))
        lines = [json.dumps({"id": str(line), "text": text}).encode() + b"\n" for line, text in enumerate(texts, 1)]
        half = len(lines) // 2
        space.write("slice.jsonl", lines)
        space.write("halves/0.jsonl", lines[:half])
        space.write("halves/1.jsonl", lines[half:])
        theirs = measure((space.options.datatrove, __file__, "halves", "theirs"), folder=space.folder)
        their_rate = megabytes_of(texts) / theirs.seconds
        prepare = script("prepare_megatron", "input=slice.jsonl", "special_tokens=text", "output_dir=slice")
        measure(prepare, folder=space.folder)
        measure(ours("slice", "slice-export"), folder=space.folder)

    def row(name, rate):
        return name, f"{rate:.2f}", f"{rate / their_rate:.0f}" if their_rate else ""

    yield "Method", "MB of text a second", "Times datatrove"
    yield row(f"Export with near_dedup={THRESHOLD}", rates["export"])
    yield row("The same, with tokenizing", rates["both"])
    if their_rate:
        yield row("datatrove's four MinHash stages, on a slice", their_rate)
        by_us = _removed_lines(space.folder / "slice-export").keys()
        files = (space.folder / "theirs" / "removed").glob("*.jsonl")
        by_them = {int(json.loads(line)["id"]) for path in files for line in path.read_bytes().splitlines()}
        # datatrove may keep another document of a cluster than the first.
        clusters = _removed_lines(space.folder / "slice-export")
        in_our_clusters = by_them & {*clusters, *clusters.values()}
        agreement = (
            f"we remove {len(by_us)} and datatrove {len(by_them)}, of which {len(by_us & by_them)} are the same "
            f"and {len(in_our_clusters)} lie in our clusters"
        )
        yield f"Of the slice's {len(texts):,} documents, {agreement}", "", ""


def _removed_lines(folder):
    """The line of each near-duplicate, with that of its kept copy."""
    if not (folder / "corpus.dropped.table").exists():
        return {}
    dropped, kept = (np.load(folder / f"corpus.{name}.table")["line"].tolist() for name in ("dropped", "dropped.kept"))
    return dict(zip(dropped, kept, strict=True))


def _slice_with_its_duplicates(space, removed):
    """Every nth document would part nearly every pair. So the slice also has up to 200 pairs that we found."""
    lines = set(range(1, len(space.texts) + 1, space.every_nth(SLICE_MEGABYTES)))
    for pair in list(removed.items())[:: max(1, len(removed) // 200)]:
        lines.update(pair)
    return [space.texts[line - 1] for line in sorted(lines)]


def at_scale(space):
    from measure import measure
    from workspace import require, script

    words = sorted({word for word in " ".join(space.texts[:300]).split() if word.isascii() and word.islower()})
    words = [word for word in words if word.isalpha()]
    yield "Documents", "Near copies of one page", "Removed", "Seconds", "Ratio", "Largest process, MB"
    first = None
    for count, copied_share in [(SCALE_DOCUMENTS, 0), (10 * SCALE_DOCUMENTS, 0), (10 * SCALE_DOCUMENTS, 0.1)]:
        source = space.write("in.jsonl.zst", _made_up_pages(words, count, copied_share))
        measure(script("prepare_megatron", f"input={source}", "output_dir=tokens"), folder=space.folder)
        keys = "input=tokens", "format=megatron", f"near_dedup={THRESHOLD}", "output_dir=export"
        taken = measure(script("export_tokens", *keys), folder=space.folder)
        (info,) = json.loads((space.folder / "export" / "corpus.manifest.json").read_bytes())["streams"]
        removed = info["counts"]["dropped"].get("near duplicate", 0)
        copies = round(count * copied_share)
        require(0.99 * copies - 1 <= removed <= copies, f"{removed:,} removed of {copies:,} copies")
        first = first or taken
        ratio = taken.seconds / first.seconds
        yield (
            f"{count:,}",
            f"{copies:,}",
            f"{removed:,}",
            f"{taken.seconds:.1f}",
            f"{ratio:.1f}",
            round(taken.process_mb),
        )
        for name in ("tokens", "export"):
            shutil.rmtree(space.folder / name)


def _made_up_pages(words, count, copied_share):
    """Random words. Each near copy is one page with a footer of its own."""
    generator = np.random.default_rng(0)
    words = np.array([word.encode() for word in words], object)
    page = b" ".join(generator.choice(words, 2 * SCALE_WORDS))
    every = round(1 / copied_share) if copied_share else count + 1
    for first in range(0, count, 10_000):
        texts = words[generator.integers(len(words), size=(min(10_000, count - first), SCALE_WORDS))].tolist()
        for number, text in enumerate(texts, first + 1):
            yield b'{"text": "%s"}\n' % (b" ".join(text) if number % every else b"%s Visit %d" % (page, number))


def chances(space):
    """Passages of 30 to 300 words, each followed by a copy with a header, a footer or changed words."""
    import tokenizers
    from measure import measure
    from workspace import script

    generator = random.Random(0)
    pairs = []
    for text in generator.sample(space.texts, min(PLANTED_PAIRS, len(space.texts))):
        words = text.split(" ")[: generator.randint(30, 300)]
        others = generator.choice(space.texts).split()
        changed = list(words)
        if generator.random() < 0.5:
            for place in generator.sample(range(len(words)), round(len(words) * generator.random() ** 2 / 8)):
                changed[place] = generator.choice(others)
        else:
            place = generator.choice([0, len(words)])
            changed[place:place] = others[: round(len(words) * generator.random() ** 2 * 1.5)]
        pairs.append((" ".join(words), " ".join(changed)))
    space.write("in.jsonl", (json.dumps({"text": text}).encode() + b"\n" for pair in pairs for text in pair))
    measure(
        script("prepare_megatron", "input=in.jsonl", "special_tokens=text", "output_dir=tokens"), folder=space.folder
    )

    tokenizer = tokenizers.Tokenizer.from_file(space.gpt2)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.x
        tokenizer = tokenizer.compile()
    texts = [tokenizer.decode([number]) for number in range(50257)]
    forms = [number if "\ufffd" in text else text.strip().lower() for number, text in enumerate(texts)]

    def shingles(text):
        ids = tokenizer.encode(text).ids
        counted = [forms[number] for number in ids if forms[number] != ""]
        return {tuple(ids)} if len(counted) < 20 else {tuple(counted[at : at + 5]) for at in range(len(counted) - 4)}

    sets = [(shingles(original), shingles(copy)) for original, copy in pairs]
    similarities = np.array([len(one & other) / len(one | other) for one, other in sets])
    thresholds = [0.5, 0.7, 0.8, 0.9]
    is_removed = []
    for threshold in thresholds:
        keys = "input=tokens", "format=megatron", f"near_dedup={threshold}", f"output_dir={threshold}"
        measure(script("export_tokens", *keys), folder=space.folder)
        removed = _removed_lines(space.folder / str(threshold))
        # A passage that the corpus itself holds twice is kept elsewhere, and says nothing about its pair.
        is_removed.append([2 * number in removed for number in range(1, len(pairs) + 1)])
        if threshold == thresholds[0]:
            is_alone = np.array([removed.get(2 * n, 2 * n - 1) == 2 * n - 1 for n in range(1, len(pairs) + 1)])
    yield "Similarity", "Pairs", *(f"Removed at {threshold}" for threshold in thresholds)
    for low, high in pairwise([0, 0.5, 0.55, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1.01]):
        in_range = is_alone & (low <= similarities) & (similarities < high)
        shares = (f"{np.mean(np.array(flags)[in_range]):.1%}" for flags in is_removed)
        yield f"{low} to {min(high, 1)}", f"{in_range.sum():,}", *shares


def datatrove_minhash(folder, output):
    """Its four stages with their default configuration: 5-grams of words, 14 buckets of 8 hashes."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    config = minhash.MinhashConfig()
    removed = JsonlWriter(f"{output}/removed", compression=None)
    stages = [
        (2, [JsonlReader(folder), minhash.MinhashDedupSignature(f"{output}/signatures", config)]),
        (config.num_buckets, [minhash.MinhashDedupBuckets(f"{output}/signatures", f"{output}/buckets", config=config)]),
        (1, [minhash.MinhashDedupCluster(f"{output}/buckets", f"{output}/ids", config=config)]),
        (
            2,
            [
                JsonlReader(folder),
                minhash.MinhashDedupFilter(f"{output}/ids", exclusion_writer=removed),
                JsonlWriter(f"{output}/kept", compression=None),
            ],
        ),
    ]
    for number, (tasks, steps) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks=tasks, workers=min(tasks, 2), logging_dir=f"{output}/logs/{number}").run()


if __name__ == "__main__":
    datatrove_minhash(*sys.argv[1:])
