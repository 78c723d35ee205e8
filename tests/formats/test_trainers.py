"""What a summary says to give a trainer is given, word for word, to that trainer's own reader."""

import argparse
import importlib.util
import json
import re
import shlex
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from steps.jobs import WITH_BOS, tiny_documents

from support import (
    ROOT,
    TINY,
    TINY_EOS,
    TINY_FILE,
    documents_in,
    made_up_texts,
    needs,
    reference,
    run,
    write_jsonl,
)

pytestmark = pytest.mark.filterwarnings("ignore")
CHAT_INPUT = ROOT / "tests" / "released" / "0.2" / "input"
LENGTH = 16


def prepare(texts, folder, *keys, **options):
    write_jsonl(f"{folder}-in/a.jsonl", texts)
    return run("prepare_megatron", f"input={folder}-in", TINY, f"output_dir={folder}", "workers=0", *keys, **options)


def prepare_chats():
    keys = [f"input={CHAT_INPUT / 'chats'}", f"tokenizer.path={CHAT_INPUT / 'instruct'}", "output_dir=chats"]
    run("prepare_chat", *keys)
    return documents_in("chats", "megatron")


def trainer_lines(printed):
    """The lines labelled `trainer`, and those without a label that follow them."""
    blocks = re.findall(r"^( *)trainer +(.*(?:\n\1 {5,}.*)*)", printed, re.MULTILINE)
    return [line.strip() for _, block in blocks for line in block.splitlines()]


def joined(documents):
    return [token for ids in documents for token in ids]


@pytest.mark.parametrize("key", ["extend=true", "overwrite=true"])
def test_a_replaced_pair_takes_its_caches_with_it_and_no_others(key):
    prepare(made_up_texts(5), "out")
    own = ["corpus_text_document/cache/GPTDataset_indices/a.npy", "corpus_text_document_train_indexmap_9ns_doc_idx.npy"]
    others = ["other_text_document/cache/GPTDataset_indices/a.npy", "corpus_text_document/notes.txt"]
    for name in own + others:
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).touch()
    command = ["prepare_megatron", "input=out-in", TINY, "output_dir=out"]
    assert "already finished" in run(*command)
    assert all(Path("out", name).exists() for name in own)
    write_jsonl("out-in/b.jsonl", ["More."])
    assert "--data-cache-path" in run(*command, key)
    assert [name for name in own + others if Path("out", name).exists()] == others


def megatron_datasets(printed, train_samples, valid_samples=0):
    """Builds the training and validation sets as Megatron-LM's pretrain_gpt.py does from its flags."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    parser = argparse.ArgumentParser()
    for flag in ("--data-path", "--train-data-path", "--valid-data-path"):
        parser.add_argument(flag, nargs="*")
    parser.add_argument("--split")
    parser.add_argument("--multiple-validation-sets", action="store_true")
    flags = parser.parse_args(shlex.split(" ".join(trainer_lines(printed))))
    by_split = [get_blend_from_list(flags.train_data_path), get_blend_from_list(flags.valid_data_path), None]
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=get_blend_from_list(flags.data_path),
        blend_per_split=by_split if any(by_split) else None,
        split=flags.split,
        multiple_validation_sets=flags.multiple_validation_sets,
        tokenizer=SimpleNamespace(vocab_size=300, eod=TINY_EOS, unique_identifiers="tiny"),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    sizes = [train_samples, valid_samples, 0]
    return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()[:2]


def texts_seen(dataset):
    """The texts that lie whole in a GPTDataset's samples, or in those of each dataset that a blend draws on."""
    texts = set()
    for part in getattr(dataset, "datasets", [dataset]):
        order = part.shuffle_index.argsort().tolist()
        ids = joined(part[number]["tokens"].tolist() for number in order)
        texts.update(reference(TINY_FILE).decode(ids, skip_special_tokens=False).split("<|endoftext|>")[:-1])
    return texts


def samples_in(texts, epochs):
    return epochs * len(joined(tiny_documents(texts))) // LENGTH


@pytest.mark.slow
@pytest.mark.parametrize("key", ["extend=true", "overwrite=true"])
def test_megatron_sees_the_new_tokens_of_a_replaced_pair(key):
    texts = made_up_texts(40)
    samples = samples_in(texts, 3)
    train, valid = megatron_datasets(prepare(texts[:20], "my out"), samples)
    assert texts_seen(train) == set(texts[:20]) and valid is None
    assert Path("my out/corpus_text_document/cache").is_dir()
    write_jsonl("my out-in/b.jsonl", texts[20:])
    printed = run("prepare_megatron", "input=my out-in", TINY, "output_dir=my out", key)
    assert texts_seen(megatron_datasets(printed, samples)[0]) == set(texts)


@pytest.mark.slow
def test_megatron_reads_shards_for_several_epochs_in_proportion_even_with_a_tiny_one():
    shards = [made_up_texts(60, 1), made_up_texts(20, 2), ["Hi"]]
    for number, texts in enumerate(shards):
        write_jsonl(f"in/{number}.jsonl", texts)
    printed = run("prepare_megatron", "input=in", TINY, "shards=true", "output_dir=out")
    assert "corpus_00002_text_document" in printed.partition("Under 32,768 tokens")[2]
    samples = samples_in(joined(shards), 8)
    train, _ = megatron_datasets(printed, samples)
    assert len(train) >= samples and texts_seen(train) == set(joined(shards))
    drawn = Counter(int(train[number]["dataset_id"]) for number in range(samples))
    assert [drawn[number] for number in range(3)] == pytest.approx([samples_in(texts, 8) for texts in shards], abs=2)


def mix(*keys):
    sources = {"web": made_up_texts(40, 1), "books": made_up_texts(30, 2)}
    arguments = ["format=megatron", "total_tokens=12000", "output_dir=mix", *keys]
    for name, texts in sources.items():
        prepare(texts, name)
        arguments += [f"sources.{name}.input={name}", f"sources.{name}.weight=1", f"sources.{name}.max_epochs=8"]
    return sources, run("mix_tokens", *arguments)


@pytest.mark.slow
def test_megatron_never_validates_on_a_mixs_repeats():
    sources, printed = mix()
    train, valid = megatron_datasets(printed, 2000, 10)
    assert valid is None and texts_seen(train) == set(joined(sources.values()))
    assert "another --split would validate on training data" in printed


@pytest.mark.slow
def test_megatron_takes_a_split():
    sources, printed = mix("val_fraction=0.3")
    train, valid = map(texts_seen, megatron_datasets(printed, 2000, 500))
    assert valid and not train & valid and train | valid == set(joined(sources.values()))


@pytest.mark.slow
def test_megatron_validates_on_each_source():
    sources, printed = mix("val_fraction=0.3", "val_by_source=true")
    train, valid = megatron_datasets(printed, 2000, 500)
    held_out = [set(texts) - texts_seen(train) for texts in sources.values()]
    assert sorted(map(sorted, map(texts_seen, valid))) == sorted(map(sorted, held_out))


def olmo_dataset(printed, **changes):
    """The printed configuration's dataset. With `changes`, the packing dataset of the same arguments."""
    needs(importlib.util.find_spec("olmo_core"), "OLMo-core is not installed")
    from olmo_core import data

    (line,) = trainer_lines(printed)
    names = dict(vars(data))
    if changes:
        names["NumpyFSLDatasetConfig"] = lambda **given: data.NumpyPackedFSLDatasetConfig(**given | changes)
    config = eval(line, names)
    config.work_dir = str(Path("work").absolute())
    dataset = config.build()
    dataset.prepare()
    return dataset


def olmo_documents(dataset):
    """Each document of a packing dataset, by the lengths at which it masks attention, without the padding."""
    documents = []
    for row in dataset:
        ids = row["input_ids"].tolist()
        start = 0
        for length in row["doc_lens"].tolist():
            document = ids[start : start + length]
            start += length
            if set(document) != {dataset.pad_token_id}:
                documents.append(document)
    return documents


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", [TINY_FILE, WITH_BOS], ids=["without BOS", "with BOS"])
def test_olmo_core_sees_every_token_and_boundary(tokenizer):
    write_jsonl("in.jsonl", made_up_texts(200))
    run("prepare_megatron", "input=in.jsonl", f"tokenizer.path={tokenizer}", "output_dir=tokens")
    documents = documents_in("tokens", "megatron")
    printed = run("export_tokens", "input=tokens", "format=olmo", "output_dir=olmo")
    assert ("bos_token_id=None" in printed) == (tokenizer == TINY_FILE) and "work_dir" in printed
    ids = joined(documents)
    assert joined(row["input_ids"].tolist() for row in olmo_dataset(printed)) == ids[: len(ids) // 2048 * 2048]

    from olmo_core.data.utils import iter_document_indices

    packed = olmo_dataset(printed, generate_doc_lengths=True)
    markers = {"eos_token_id": packed.eos_token_id, "bos_token_id": packed.bos_token_id}
    bounds = iter_document_indices(packed.paths[0], dtype=packed.dtype, **markers)
    assert [ids[start:stop] for start, stop in bounds] == documents
    assert sum(int(row["label_mask"].sum()) for row in packed) == len(ids)


@pytest.mark.slow
def test_olmo_core_keeps_each_conversation_whole():
    conversations = prepare_chats()
    printed = run("export_tokens", "input=chats", "format=olmo", "output_dir=olmo")
    dataset = olmo_dataset(printed.replace("expand_glob=True", "expand_glob=True, generate_doc_lengths=True"))
    assert sorted(ids[:-1] for ids in olmo_documents(dataset)) == sorted(conversations)
    trained = sum(Path("chats/corpus_messages_document.mask").read_bytes())
    assert sum(int(row["label_mask"].sum()) for row in dataset) == trained


def trl_batches(printed):
    """What TRL's trainer feeds to the model in one epoch."""
    import datasets
    import transformers
    import trl

    def on_the_cpu(**given):
        return trl.SFTConfig(**given, output_dir="run", use_cpu=True, bf16=False, per_device_train_batch_size=1)

    def without_the_shared_cache(*given, **named):
        return datasets.load_dataset(*given, **named, cache_dir="cache")

    names = {"load_dataset": without_the_shared_cache, "SFTConfig": on_the_cpu}
    rows, config = [eval(line, names) for line in trainer_lines(printed)]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=310, **sizes))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(TINY_FILE), eos_token="<|endoftext|>")
    trainer = trl.SFTTrainer(model, config, train_dataset=rows["train"], processing_class=tokenizer)
    return list(trainer.get_train_dataloader())


def trl_documents(batches):
    documents = []
    for batch in batches:
        ids = batch["input_ids"][0].tolist()
        positions = batch["position_ids"][0].tolist() if "position_ids" in batch else range(len(ids))
        for token, position in zip(ids, positions, strict=True):
            if position == 0:
                documents.append([])
            documents[-1].append(token)
    return documents


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["pack=2048", "token_per_file=4000"]], ids=["documents", "packed"])
def test_trl_sees_every_token_and_boundary(keys):
    texts = made_up_texts(30, most_words=300)
    documents = tiny_documents(texts)
    assert 1024 < max(map(len, documents)) <= 2048
    prepare(texts, "tokens")
    printed = run("export_tokens", "input=tokens", "format=parquet", f"output_dir={json.dumps('for [trl]')}", *keys)
    assert sorted(trl_documents(trl_batches(printed))) == sorted(documents)


@pytest.mark.slow
def test_trl_trains_on_the_replies_of_packed_conversations():
    conversations = prepare_chats()
    batches = trl_batches(run("export_tokens", "input=chats", "format=parquet", "pack=2048", "output_dir=packed"))
    assert sorted(trl_documents(batches)) == sorted(conversations)
    trained = sum(Path("chats/corpus_messages_document.mask").read_bytes())
    assert sum(int((batch["labels"] != -100).sum()) for batch in batches) == trained
