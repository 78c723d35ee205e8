"""The four preparing scripts, file to file, beside their baselines. Each function yields the rows of a table."""

import io
import itertools
import json
import lzma
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
from huggingface_hub import hf_hub_download
from workspace import baseline, megabytes_of, released, require, script

CORES = len(os.sched_getaffinity(0))
HEADING = "Input", "Baseline", "lmprep MB/s", "Baseline MB/s", "Speed ratio", "lmprep MB", "Baseline MB"


def row(input, name, megabytes, ours, theirs, their_rate=None):
    rate, their_rate = megabytes / ours.seconds, their_rate or megabytes / theirs.seconds
    figures = f"{rate:.1f}", f"{their_rate:.1f}", f"{rate / their_rate:.2f}"
    return input, name, *figures, f"{ours.total_mb:.0f}", f"{theirs.total_mb:.0f}"


def pile(space):
    """The slow loop runs on a part, with its start-up time taken off."""
    repeat, step = space.options.repeat, space.every_nth(20)
    again = max(1, round(20 / space.megabytes))
    source = space.write("in.jsonl.zst", space.lines, repeat)
    parts = [space.write(f"part/{n:03d}.jsonl.zst", space.lines[::step][n::CORES], again) for n in range(CORES)]
    tiny = space.write("tiny.jsonl.zst", [b'{"text": "a"}\n'])
    ours, theirs, start_up = space.compare(
        ours=script("preprocess_pile", f"input={source}", "normalizer=NFC", "output_dir=ours"),
        theirs=[baseline("hdf5_loop", part, space.gpt2, f"theirs/{n:03d}.h5") for n, part in enumerate(parts)],
        idle=[baseline("hdf5_loop", tiny, space.gpt2, f"idle/{n}.h5") for n in range(CORES)],
    )
    space.compare(1, check=script("preprocess_pile", "input=part", "normalizer=NFC", "output_dir=check"))
    for paths in zip(*(sorted(space.folder.glob(f"{name}/*.h5")) for name in ("check", "theirs")), strict=True):
        require(np.array_equal(*(h5py.File(path)["data"][:] for path in paths)), paths)
    their_rate = megabytes_of(space.texts[::step]) * again / (theirs.seconds - start_up.seconds)
    yield HEADING
    yield row(".jsonl.zst", "ftfy and tokenizers in a loop", space.megabytes * repeat, ours, theirs, their_rate)


def megatron(space):
    options, megabytes = space.options, space.megabytes * space.options.repeat
    plain, packed = (space.write(name, space.lines, options.repeat) for name in ("in.jsonl", "in.jsonl.zst"))
    cases = [(".jsonl", plain, space.gpt2), (".jsonl.zst", packed, space.gpt2)]
    if options.tokenizer:
        cases += [
            (f"{label}, {os.path.basename(options.tokenizer)}", path, options.tokenizer) for label, path, _ in cases
        ]
    yield HEADING
    results = []
    for label, source, tokenizer in cases:
        chosen = f"tokenizer.path={tokenizer}", "tokenizer.eos_token=<|endoftext|>"
        ours, theirs = space.compare(
            ours=script("prepare_megatron", f"input={source}", *chosen, "output_dir=ours"),
            theirs=baseline("whole_file_gigatoken", source, tokenizer, "theirs/out"),
        )
        for ending in ("bin", "idx"):
            space.require_same(f"ours/corpus_text_document.{ending}", f"theirs/out.{ending}")
        results.append(ours)
        yield row(label, "whole-file gigatoken", megabytes, ours, theirs)
    if options.datatrove:
        step = space.every_nth(30)
        for n in range(CORES):
            space.write(f"part/{n:03d}.jsonl", space.lines[::step][n::CORES])
        theirs, _ = space.compare(
            1,
            theirs=baseline("datatrove", "part", space.gpt2, "theirs", python=options.datatrove),
            check=script("prepare_megatron", "input=part", "output_dir=check"),
        )
        joined = b"".join(path.read_bytes() for path in sorted(space.folder.glob("theirs/*.bin")))
        require(joined == (space.folder / "check/corpus_text_document.bin").read_bytes(), "datatrove's and ours")
        their_rate = megabytes_of(space.texts[::step]) / theirs.seconds
        yield row(".jsonl", "datatrove, on a part", megabytes, results[0], theirs, their_rate)


def short(space):
    """A record for each line of the corpus that is not blank."""
    texts = [line for text in space.texts for line in text.split("\n") if line.strip()]
    source = space.write("in.jsonl", (f"{json.dumps({'text': text}, ensure_ascii=False)}\n".encode() for text in texts))
    ours, theirs, before = space.compare(
        ours=script("prepare_megatron", f"input={source}", "output_dir=ours"),
        theirs=baseline("whole_file_gigatoken", source, space.gpt2, "theirs/corpus_text_document"),
        before=released(space, "prepare_megatron", f"input={source}", "output_dir=before"),
    )
    for other, ending in itertools.product(("theirs", "before"), ("bin", "idx")):
        space.require_same(f"ours/corpus_text_document.{ending}", f"{other}/corpus_text_document.{ending}")
    yield HEADING
    yield row("short", "whole-file gigatoken", megabytes_of(texts), ours, theirs)
    yield row("short", "release 0.2", megabytes_of(texts), ours, before)


def start_up(space):
    """Three documents, so that nearly all the time is the start and the end."""
    job = "prepare_megatron", f"input={space.write('three.jsonl', space.lines[:3])}"
    ours, before = space.compare(
        ours=script(*job, "output_dir=ours"), before=released(space, *job, "output_dir=before")
    )
    for ending in ("bin", "idx"):
        space.require_same(f"ours/corpus_text_document.{ending}", f"before/corpus_text_document.{ending}")
    yield "Input", "Seconds", "Release 0.2, seconds", "Speed ratio"
    yield "three documents", f"{ours.seconds:.2f}", f"{before.seconds:.2f}", f"{before.seconds / ours.seconds:.2f}"


def release(space):
    """Every script beside its released self, on the corpus once."""
    space.write("in.jsonl", space.lines)
    space.write("in.txt", (f"{text}\n".encode() for text in space.texts[::4]))
    write_shards(space, 1)
    space.compare(1, tokens=script("prepare_megatron", "input=in.jsonl", "output_dir=tokens"))
    cases = {
        "the corpus": ("prepare_megatron", "input=in.jsonl"),
        "ftfy and NFC": ("preprocess_pile", "input=in.jsonl", "normalizer=NFC"),
        "a filter": ("filter_example", "input=in.jsonl"),
        "a quarter by lines, T5": ("pre_tokenize_data", "input=in.txt", "tokenizer=t5"),
        ".xz shards": ("prepare_openwebtext", "input=in"),
        "shuffled and split": ("export_tokens", "input=tokens", "format=megatron", "shuffle=true", "val_fraction=0.01"),
    }
    as_released = {"a quarter by lines, T5": ["special_tokens=text", "max_unknown_share=1"]}
    if model := space.options.sentencepiece:
        as_released[os.path.basename(model)] = ["special_tokens=text", "add_bos_token=false"]
        cases[os.path.basename(model)] = "prepare_megatron", "input=in.jsonl", f"tokenizer.path={model}"
    yield "Script", "Input", "Seconds", "Release 0.2, seconds", "Speed ratio"
    for label, (name, *arguments) in cases.items():
        ours, before = space.compare(
            ours=script(name, *arguments, *as_released.get(label, ()), "output_dir=ours"),
            before=released(space, name, *arguments, "output_dir=before"),
        )
        for path in (space.folder / "before").rglob("*.*"):
            if path.suffix != ".json" and "dropped" not in path.name:
                space.require_same(path, f"ours/{path.relative_to(space.folder / 'before')}")
        yield name, label, f"{ours.seconds:.2f}", f"{before.seconds:.2f}", f"{before.seconds / ours.seconds:.2f}"


def pretokenize(space):
    """The corpus once, since the baseline holds every id in a Python list. The two shuffle differently."""
    model = hf_hub_download("google-t5/t5-small", "spiece.model")
    source = space.write("in.txt", (f"{text}\n".encode() for text in space.texts))
    keys = "tokenizer=t5", "add_eos_token=false", "max_unknown_share=1"
    ours, theirs = space.compare(
        ours=script("pre_tokenize_data", f"input={source}", *keys, "output_dir=ours"),
        theirs=baseline("line_pool", source, model, "theirs/corpus.npy"),
    )
    counts = [np.bincount(np.load(space.folder / name / "corpus.npy")) for name in ("ours", "theirs")]
    require(np.array_equal(*counts), "the counts of each id")
    yield HEADING
    yield row("lines, the corpus once", "a pool, one line a task", space.megabytes, ours, theirs)


def write_shards(space, repeat):
    """Shards of about the real ones' size: 400 articles, xz at its default level."""

    def shard_of(start):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for number, text in enumerate(space.texts[start : start + 400]):
                member, data = tarfile.TarInfo(f"{number:07d}.txt"), text.encode()
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        return lzma.compress(buffer.getvalue())

    with ThreadPoolExecutor(CORES) as threads:
        shards = list(threads.map(shard_of, range(0, len(space.texts), 400)))
    for number, shard in enumerate(shards * repeat):
        space.write(f"in/urlsf_subset00-{number}_data.xz", [shard])


def openwebtext(space):
    write_shards(space, space.options.repeat)
    ours, shuffled, theirs = space.compare(
        ours=script("prepare_openwebtext", "input=in", "output_dir=ours"),
        shuffled=script("prepare_openwebtext", "input=in", "output_dir=shuffled", "shuffle=true"),
        theirs=baseline("shard_pool", "in", "theirs"),
    )
    for name in os.listdir(space.folder / "theirs"):
        space.require_same(f"ours/{name}", f"theirs/{name}")
    megabytes = space.megabytes * space.options.repeat
    yield HEADING
    yield row(".xz shards", "a pool, one shard a task", megabytes, ours, theirs)
    yield row(".xz shards, shuffle=true", "lmprep without shuffle", megabytes, shuffled, ours)
