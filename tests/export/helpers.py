"""Runs the scripts' jobs in this process, to fit many cases in, and reads what they wrote."""

import importlib
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import lmprep_common.api as lm
from support import TINY_FILE, manifest_of, write_jsonl

CHAT_TOKENIZER = "smollm2_instruct"


def job(script, source, output, **keys):
    module = importlib.import_module(f"lmprep_common.scripts.{script}")
    if source:
        keys["input"] = source
    return lm.run(module.Settings, module.build_job, output_dir=str(output), **{"workers": 0} | keys)


def export(source, output, format="megatron", **keys):
    source = [str(each) for each in source] if isinstance(source, list) else str(source)
    return job("export_tokens", source, output, format=format, **keys)


def mix(sources, output, **keys):
    return job("mix_tokens", None, output, sources=sources, **keys)


def prepare(name, texts, **keys):
    """An output in the folder `name`, by the tiny tokenizer unless the keys name another."""
    if "tokenizer" not in keys:
        keys.setdefault("tokenizer.path", str(TINY_FILE))
    return job("prepare_megatron", str(write_jsonl(f"{name}.jsonl", texts)), name, **keys)


def verified(path):
    found = lm.inspecting.verify(lm.ToolSettings(input=str(path)), True, 1000, 0, 0)
    assert not found.problems, found.problems
    return found


def column(folder, name):
    return [row for path in sorted(Path(folder).glob("*.parquet")) for row in pq.read_table(path)[name].to_pylist()]


def cut(values, lengths):
    assert sum(lengths) == len(values)
    return [values[a:b] for a, b in pairwise([0, *accumulate(lengths)])]


def chunks(ids, size):
    return [ids[at : at + size] for at in range(0, len(ids), size)]


def packed_pieces(folder):
    """The ids and the labels of each piece in packed Parquet."""
    lengths = column(folder, "seq_lengths")
    ids, labels = (
        [piece for row, some in zip(column(folder, name), lengths, strict=True) for piece in cut(row, some)]
        for name in ("input_ids", "labels")
    )
    return list(zip(ids, labels, strict=True))


def kept_copies(folder):
    """By the file's stem and the line of each duplicate: its reason, the place of the kept copy, and the similarity."""
    found = {}
    for info in manifest_of(folder)["streams"]:
        if info["kept_table"]:
            stems = [Path(source["path"]).stem for source in info["sources"]]
            tables = (np.load(Path(folder, info[name])).tolist() for name in ("dropped_table", "kept_table"))
            for (source, line, cause), (kept_source, kept_line, similarity) in zip(*tables, strict=True):
                if not np.isnan(similarity):
                    found[stems[source], line] = info["causes"][cause][0], (stems[kept_source], kept_line), similarity
    return found
