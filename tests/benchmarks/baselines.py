"""The methods of the tools that lmprep replaces, written anew on today's libraries: `baselines.py NAME ARGUMENTS`.

Each imports only what it needs, since start-up is part of its time.
"""

import os
import struct
import sys
from pathlib import Path

CORES = len(os.sched_getaffinity(0))


def hdf5_loop(source, tokenizer_file, output):
    """Cerebras's script: one process a file, with ftfy and the tokenizer called for each document."""
    import ftfy
    import h5py
    import lm_dataformat
    import numpy as np
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
    eos, ids = tokenizer.token_to_id("<|endoftext|>"), []
    for text in lm_dataformat.Reader(source).stream_data():
        ids += tokenizer.encode(ftfy.fix_text(text, normalization="NFC")).ids
        ids.append(eos)
    with h5py.File(output, "w") as file:
        file.create_dataset("data", data=np.array(ids, np.uint16))


def whole_file_gigatoken(source, tokenizer_file, prefix):
    """Megatron-LM's fast script: one call encodes the file on all cores. The writing here is all NumPy."""
    import awkward
    import gigatoken
    import numpy as np

    tokenizer = gigatoken.Tokenizer.from_json(Path(tokenizer_file).read_bytes())
    (eos,) = tokenizer.encode("<|endoftext|>")
    documents = tokenizer.encode_files(gigatoken.JsonlFileSource([source], field="text"))
    lengths = awkward.to_numpy(awkward.num(documents))
    lengths = lengths[lengths > 0]
    dtype, code = (np.uint16, 8) if tokenizer.vocab_size < 65500 else (np.int32, 4)
    ids = awkward.to_numpy(awkward.flatten(documents))
    ends = np.cumsum(lengths + 1)
    tokens = np.full(ends[-1], eos, dtype)
    if len(ids) > 100 * len(lengths):  # slices are quicker than a mask for all but tiny documents
        for number, (start, end) in enumerate(zip((ends - lengths - 1).tolist(), (ends - 1).tolist(), strict=True)):
            tokens[start:end] = ids[start - number : end - number]
    else:
        is_text = np.ones(len(tokens), bool)
        is_text[ends - 1] = False
        tokens[is_text] = ids
    tokens.tofile(f"{prefix}.bin")
    with open(f"{prefix}.idx", "wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(lengths) + 1))
        for array in (
            (lengths + 1).astype("<i4"),
            (ends - lengths - 1) * tokens.itemsize,
            np.arange(len(ends) + 1),
        ):
            index.write(array.tobytes())


def datatrove(folder, tokenizer_file, output):
    """One task a file. It needs an older `tokenizers`, and so an environment of its own."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import MegatronDocumentTokenizer

    writer = MegatronDocumentTokenizer(output, tokenizer_name_or_path=tokenizer_file, eos_token="<|endoftext|>")
    LocalPipelineExecutor([JsonlReader(folder), writer], tasks=CORES, logging_dir=f"{output}/logs").run()


def datatrove_index(items, folder):
    """The hashes that its indexer would save. That step itself needs lighteval."""
    import json

    import numpy as np
    from datatrove.utils.hashing import HashConfig, create_hash_func
    from datatrove.utils.text import ngrams, simplify_text
    from datatrove.utils.word_tokenizers import load_word_tokenizer

    split, hashed = load_word_tokenizer("en").word_tokenize, create_hash_func(HashConfig())
    texts = (json.loads(line)["text"] for line in Path(items).read_bytes().splitlines())
    hashes = {hashed(" ".join(run)) for text in texts for run in ngrams(split(simplify_text(text)), 13)}
    os.mkdir(folder)
    np.array(list(hashes), "<u8").tofile(f"{folder}/items.index.hashes")


def datatrove_filter(folder, index, output):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
    from datatrove.pipeline.readers import JsonlReader

    steps = [JsonlReader(folder), NGramsDecontFilter(index, NGramsDecontConfig(n_grams=13))]
    LocalPipelineExecutor(steps, tasks=CORES, logging_dir=f"{output}/logs").run()


def _load_pieces(model_file):
    import sentencepiece

    global PIECES
    PIECES = sentencepiece.SentencePieceProcessor(model_file=model_file)


def _encode_line(line):
    return PIECES.encode(line)


def line_pool(source, model_file, output):
    """The SentencePiece script's file mode: a pool, one line a task, then a shuffle of Python lists."""
    import multiprocessing
    import random

    import numpy as np

    with open(source, encoding="utf-8") as lines, multiprocessing.Pool(CORES, _load_pieces, [model_file]) as pool:
        documents = list(pool.imap_unordered(_encode_line, lines))
    random.shuffle(documents)
    np.save(output, np.array([token for document in documents for token in document], np.int16))


def _unpack_shard(paths):
    import tarfile

    shard, output = paths
    with tarfile.open(shard) as archive, open(output, "w", encoding="utf-8") as text:
        for name in archive.getnames():
            for line in archive.extractfile(name).readlines():
                if line := line.strip():
                    text.write(line.decode() + "\n")
            text.write("\n")


def shard_pool(folder, output):
    """GluonNLP's script: a pool, one shard a task, which lists the members and then goes back to each."""
    import multiprocessing

    shards = sorted(Path(folder).glob("*.xz"))
    names = [f"{output}/openwebtext-prepared-{shard.stem.removeprefix('urlsf_subset')}.txt" for shard in shards]
    with multiprocessing.Pool(CORES) as pool:
        list(pool.imap(_unpack_shard, zip(shards, names, strict=True)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
