"""prepare_chat.py beside `apply_chat_template` under `datasets.map`. Run as a script, this file is that baseline."""

import importlib.util
import json
import os
import random
import sys
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_MEGABYTES = 100  # the baseline takes about a minute for this much


def chat(space):
    """The baseline needs generation tags, so it gets trl's twin of the template. Qwen 3's twin renders other text."""
    import numpy as np
    import pyarrow
    from preparing import HEADING, row
    from workspace import megabytes_of, released, require, script

    templates = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    yield HEADING
    for label, our_template, twin, reply_size, megabytes in [
        ("SmolLM2, replies of 1,000 characters", "smollm2", "smollm2_training", 1000, MOST_MEGABYTES),
        ("Qwen 3's template, the same", "qwen3_training", "qwen3_training", 1000, MOST_MEGABYTES),
        ("SmolLM2, replies of 100 characters", "smollm2", "smollm2_training", 100, MOST_MEGABYTES / 4),
    ]:
        chats = list(conversations(space.texts[:: space.every_nth(megabytes)], reply_size))
        source = space.write("in.jsonl", (json.dumps({"messages": each}).encode() + b"\n" for each in chats))
        chosen = f"tokenizer.path={MODEL}", f"chat_template={templates / our_template}.jinja"
        ours, theirs = space.compare(
            ours=script("prepare_chat", f"input={source}", *chosen, "output_dir=ours"),
            theirs=(sys.executable, __file__, source, f"{templates / twin}.jinja", "theirs"),
        )
        files = sorted(space.folder.glob("theirs/**/cache-*.arrow"))
        table = pyarrow.concat_tables(pyarrow.ipc.open_stream(path).read_all() for path in files)
        ids, mask = (table[key].combine_chunks().flatten().to_numpy() for key in ("input_ids", "assistant_masks"))
        stem = space.folder / "ours" / "corpus_messages_document"
        require(np.array_equal(ids, np.fromfile(f"{stem}.bin", np.uint16)), "the ids")
        if our_template != twin:  # the twin also trains on the line break after <|im_end|>, whose id is 2
            mask = mask * np.append(True, ids[:-1] != 2)
        require(np.array_equal(mask, np.fromfile(f"{stem}.mask", np.uint8)), "the masks")
        megabytes = megabytes_of(message["content"] for each in chats for message in each)
        yield row(label, "apply_chat_template in datasets.map", megabytes, ours, theirs)
        if space.options.release:
            ours, before = space.compare(
                ours=script("prepare_chat", f"input={source}", *chosen, "output_dir=ours"),
                before=released(space, "prepare_chat", f"input={source}", *chosen, "output_dir=before"),
            )
            for ending in ("bin", "mask"):
                space.require_same(f"ours/{stem.name}.{ending}", f"before/{stem.name}.{ending}")
            yield row(label, "release 0.2", megabytes, ours, before)


def conversations(texts, reply_size):
    """The corpus, cut into one to four exchanges each. A question is a quarter as long as a reply."""
    generator, text, end = random.Random(0), "\n".join(texts).replace("<|", "< |"), 0
    while end < len(text):
        messages = []
        for role, size in [("user", reply_size // 4), ("assistant", reply_size)] * generator.randint(1, 4):
            start, end = end, end + generator.randint(1, 2 * size)
            messages.append({"role": role, "content": text[start:end]})
        yield messages


def datasets_map(source, template, output):
    """In batches, with a process for each core. Its result is the Arrow files in the cache."""
    import datasets
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(MODEL)  # AutoTokenizer alters tokenizer.json
    options = {"chat_template": Path(template).read_text(), "return_dict": True, "return_assistant_tokens_mask": True}
    datasets.Dataset.from_json(source, cache_dir=output).map(
        lambda batch: tokenizer.apply_chat_template(batch["messages"], **options),
        batched=True,
        num_proc=CORES,
        remove_columns="messages",
    )


if __name__ == "__main__":
    datasets_map(*sys.argv[1:])
