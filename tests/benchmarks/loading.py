"""The loaders, in this process and on one core, beside the plain ways to get the same samples."""

import random
import statistics
import time
import zlib
from pathlib import Path

import h5py
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from workspace import require, script

LENGTH, EOS = 2048, 50256


def loaders(space):
    yield "Loader", "Baseline", "lmprep samples/s", "Baseline samples/s", "Speed ratio"
    yield "GptTextDataProcessor", "Python lists", *rates(*text_loaders(space), space.options.rounds)
    space.write("in.jsonl", space.lines)
    space.compare(1, tokens=script("prepare_megatron", "input=in.jsonl", "output_dir=tokens"))
    for format in ("megatron", "hdf5", "npy", "nanogpt", "llmc"):
        options = f"format={format}", f"output_dir={format}", "token_per_file=2e9"
        space.compare(1, **{format: script("export_tokens", "input=tokens", *options)})
        pair = token_loaders(space.folder / format, format)
        yield f"TokenDataset, {format}", "numpy.memmap", *rates(*pair, space.options.rounds)


def rates(ours, theirs, rounds):
    """Each is a function that gives samples. An untimed pass checks that they are the same."""
    sums = [
        [zlib.crc32(np.stack([sample[key] for key in sorted(sample)])) for sample in samples()]
        for samples in (ours, theirs)
    ]
    require(sums[0] == sums[1], "the samples")
    taken = {ours: [], theirs: []}
    for samples in [ours, theirs] * rounds:
        started = time.perf_counter()
        taken[samples].append(sum(1 for _ in samples()) / (time.perf_counter() - started))
    rate, their_rate = map(statistics.median, taken.values())
    return f"{rate:,.0f}", f"{their_rate:,.0f}", f"{rate / their_rate:.2f}"


def text_loaders(space):
    """Both load their tokenizer anew for each pass, so that no pass finds its words cached."""
    from lmprep_common.loaders import GptTextDataProcessor

    files = [
        str(space.write(f"text/{start}.txt", (f"{text}\n\n".encode() for text in space.texts[start : start + 100])))
        for start in range(0, len(space.texts), 100)
    ]
    vocabulary, merges = (hf_hub_download("openai-community/gpt2", name) for name in ("vocab.json", "merges.txt"))
    params = {"encoder_file": vocabulary, "vocab_file": merges, "max_sequence_length": LENGTH, "batch_size": 1}
    params |= {"metadata_files": space.write("files.list", ["\n".join(files).encode()]), "shuffle": False}

    def with_lists():
        tokenizer = tokenizers.Tokenizer.from_file(space.gpt2).compile()
        held = [EOS]
        for path in files:
            held += tokenizer.encode(Path(path).read_text("utf-8"), encode_special_tokens=True).ids
            held.append(EOS)
            if len(held) >= 1_000_000 or path == files[-1]:
                starts = range(0, len(held) - LENGTH, LENGTH - LENGTH // 4)
                for start in dict.fromkeys([*starts, len(held) - LENGTH - 1]):
                    window = held[start : start + LENGTH + 1]
                    lists = {"input_ids": window[:-1], "labels": window[1:], "attention_mask": [1] * LENGTH}
                    yield {key: np.array(values, np.int32) for key, values in lists.items()}
                held = [EOS]

    return lambda: GptTextDataProcessor(params), with_lists


def token_loaders(folder, format):
    import torch

    from lmprep_common.loaders import TokenDataset

    (path,) = (path for path in folder.iterdir() if path.suffix in (".bin", ".h5", ".npy"))
    if format == "npy":
        tokens = np.load(path, mmap_mode="r")
    else:
        offset = h5py.File(path)["data"].id.get_offset() if format == "hdf5" else 1024 * (format == "llmc")
        tokens = np.memmap(path, np.uint16, "r", offset)
    dataset = TokenDataset(folder, LENGTH)
    numbers = random.Random(0).choices(range(len(dataset)), k=50_000)

    def mapped():
        for number in numbers:
            window = tokens[number * LENGTH : (number + 1) * LENGTH + 1]
            arrays = {"input_ids": window[:-1].astype(np.int32), "labels": window[1:].astype(np.int32)}
            arrays["attention_mask"] = np.ones(LENGTH, np.int32)
            yield {key: torch.from_numpy(array) for key, array in arrays.items()}

    return lambda: (dataset[number] for number in numbers), mapped
