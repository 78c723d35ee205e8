import gzip
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

from lmprep_common import UserError
from support import EOS, GOLDEN, GPT2, hub_file, ids_of, made_up_texts

KEYS = ("input_ids", "attention_mask", "labels")

# torch takes seconds to import, so only the tests that run import it.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:With .* a rank gets about")]


def processor_of(*arguments, **options):
    from lmprep_common.loaders import GptTextDataProcessor

    return GptTextDataProcessor(*arguments, **options)


def golden_files(*stems):
    return [GOLDEN / "input" / "text" / f"{stem}.txt" for stem in stems]


def own_files(texts):
    for number, text in enumerate(texts):
        Path(f"{number}.txt").write_text(text)
    return [f"{number}.txt" for number in range(len(texts))]


def params_for(files, **changes):
    Path("files.list").write_text("\ufeff" + "".join(f"{path}\r\n\r\n" for path in files))
    tokenizer = {"vocab_file": hub_file(GPT2, "merges.txt"), "encoder_file": hub_file(GPT2, "vocab.json")}
    sizes = {"max_sequence_length": 16, "batch_size": 2, "num_workers": 0}
    return {"metadata_files": "files.list", "shuffle": False, **tokenizer, **sizes, **changes}


def windows_of(examples):
    """Each example's real tokens."""
    return [(int(e["input_ids"][0]), *e["labels"][e["attention_mask"] == 1].tolist()) for e in examples]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("special_overlap_default", {}),
        ("special_overlap0", {"overlap_size": 0}),
        ("plain_overlap_default", {"add_special_tokens": False}),
        ("plain_overlap0", {"add_special_tokens": False, "overlap_size": 0}),
        ("buffer50", {"buffer_size": 50}),
        ("padded", {}),
        ("padded_inverted", {"inverted_mask": True}),
    ],
)
def test_golden_samples(name, changes):
    files = golden_files("short") if "padded" in name else golden_files("a", "empty", "b", "short", "c")
    examples = list(processor_of(params_for(files, **changes)))
    golden = np.load(GOLDEN / "cerebras" / f"samples_{name}.npz")
    repeated_rows = [9] if name == "buffer50" else []
    for key in KEYS:
        found = np.stack([example[key] for example in examples])
        np.testing.assert_array_equal(found, np.delete(golden[key], repeated_rows, 0), strict=True)


@pytest.mark.parametrize("shuffle", [False, True])
def test_golden_batches_from_a_hydra_config(shuffle):
    params = params_for(golden_files("a", "b", "short", "c"), shuffle=shuffle, shuffle_seed=1, shuffle_buffer=4)
    global_state = random.getstate()
    batches = list(processor_of(OmegaConf.create(params | {"metadata_files": ["files.list"]})).create_dataloader())
    golden = np.load(GOLDEN / "cerebras" / f"loader_{'shuffle' if shuffle else 'noshuffle'}.npz")
    for key in KEYS:
        np.testing.assert_array_equal(np.stack([batch[key].numpy() for batch in batches]), golden[key], strict=True)
    assert random.getstate() == global_state


def test_windows_follow_the_rules_for_any_sizes(monkeypatch):
    monkeypatch.setattr("lmprep_common.loaders.text_files._PIECE_CHARACTERS", 7)
    generator = random.Random(0)
    parts = [
        "it",
        "'s",
        " ",
        "  ",
        "\n",
        "\n\n",
        "中文",
        "。",
        ".",
        ",",
        "12",
        "\x1c",
        "\u00a0",
        "é",
        "_",
        "²",
        "\t",
    ]
    processor = processor_of(params_for(golden_files("a")))
    for _ in range(300):
        texts = ["".join(generator.choices(parts, k=generator.choice([0, 1, 9, 60]))) for _ in range(4)]
        length = processor.max_sequence_length = generator.randint(1, 12)
        step = generator.randint(1, length)
        processor.overlap_size, processor.buffer_size = length - step, generator.choice([1, 20, 1000])
        buffers = [[EOS]]
        for text in filter(None, texts):
            buffers[-1] += [*ids_of(text), EOS]
            if len(buffers[-1]) >= processor.buffer_size:
                buffers.append([EOS])
        expected = []
        for ids in (ids for ids in buffers if len(ids) > 1):
            starts = {*range(0, len(ids) - length, step), max(0, len(ids) - length - 1)}
            expected += [tuple(ids[start : start + length + 1]) for start in sorted(starts)]
        processor.files = own_files(texts)
        assert windows_of(processor) == expected


def test_a_huge_file_comes_in_small_pieces():
    from lmprep_common.loaders import text_files

    for unit in ("some words\n", "没有空格的句子。"):
        Path("huge.txt").write_text(unit * 400_000)
        (pieces,) = map(list, text_files.documents("huge.txt", "whole"))
        assert "".join(pieces) == unit * 400_000 and max(map(len, pieces)) < 300_000


@pytest.mark.parametrize("plural", ["", "s"])
def test_blocks_and_chosen_markers(plural):
    markers = {f"eos_token{plural}": "!", f"pad_token{plural}": "#"}
    (example,) = processor_of(params_for(own_files(["a\nb\n \n\nc\n"]), input_format="blocks", **markers))
    assert example["labels"].tolist() == [*ids_of("a\nb"), 0, *ids_of("c"), 0, *[2] * 10]


def test_short_sequences_are_seeded():
    params = params_for(golden_files("a", "b"), short_sequence_prob=0.5, shuffle_seed=0)
    first, second = (windows_of(processor_of(params)) for _ in range(2))
    assert first == second and 17 in map(len, first) and 2 <= min(map(len, first)) <= 15


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (3, False), (3, True)])
def test_epochs_differ_and_repeat_with_more_workers_than_files(workers, persistent):
    files = own_files([" ".join(made_up_texts(8, seed)) for seed in (1, 2)])
    options = {"num_workers": workers, "persistent_workers": persistent, "drop_last": False, "buffer_size": 1}
    params = params_for(files, shuffle=True, shuffle_seed=3, **options)
    processor = processor_of(params)
    loader = processor.create_dataloader()

    def epoch():
        return [tuple(row) for batch in loader for row in batch["input_ids"].tolist()]

    first, second = epoch(), epoch()
    plain = [tuple(example["input_ids"].tolist()) for example in processor_of(params | {"shuffle": False})]
    assert first != second and sorted(first) == sorted(second) == sorted(plain)
    processor.set_epoch(1)
    assert epoch() == second


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("files", "ranks", "batch_size", "workers", "numbers"),
    [(15, 8, 2, 0, "10 to 80"), (3, 4, 2, 0, "0 to 10"), (4, 1, 32, 4, "0 to 0")],
)
def test_poor_shares_are_announced_and_can_be_evened(monkeypatch, files, ranks, batch_size, workers, numbers):
    from lmprep_common.loaders.ranks import Place

    generator = random.Random(0)
    pairs = [f" {short} {long}" for short in ("cat", "dog", "sun", "red") for long in ("tree", "fish", "road", "milk")]
    texts = ["".join(generator.choices(pairs, k=160)) for _ in range(files)]  # 20 windows each
    options = {"batch_size": batch_size, "num_workers": workers, "overlap_size": 0, "shuffle": True}
    params = params_for(own_files(texts), persistent_workers=False, **options)
    stream = [EOS, *(token for text in texts for token in [*ids_of(text), EOS])]
    windows = [tuple(stream[start : start + 16]) for start in range(0, len(stream) - 16, 16)]
    steps = len(windows) // (ranks * batch_size)
    monkeypatch.setattr("lmprep_common.loaders.text.current_place", lambda: Place(0, ranks))
    with pytest.warns(UserWarning, match=f"{files} files.* {numbers} batches. even_shares=True .* about {steps}"):
        processor_of(params).create_dataloader()

    processor, seen = processor_of(params | {"even_shares": True}), []
    for rank in range(ranks):
        monkeypatch.setattr("lmprep_common.loaders.text.current_place", lambda rank=rank: Place(rank, ranks))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "With")
            batches = list(processor.create_dataloader())
        assert len(batches) == steps
        seen += [tuple(row) for batch in batches for row in batch["input_ids"].tolist()]
    assert sorted(seen) == sorted(windows[: steps * ranks * batch_size])


@pytest.mark.parametrize(
    "changes",
    [
        {"overlap_size": 16},
        {"overlap_size": -1},
        {"eos_token": "<nope>"},
        {"batch_size": None},
        {"input_format": "x"},
    ],
)
def test_bad_params_are_named(changes):
    with pytest.raises(UserError, match=next(iter(changes))):
        processor_of(params_for(golden_files("a"), **changes))


@pytest.mark.parametrize("input_format", ["whole", "blocks"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [("café".encode("cp1252"), "UTF-8"), ("a b".encode("utf-16"), "UTF-16"), (gzip.compress(b""), "gzip")],
)
def test_a_file_that_is_not_utf8_is_named(input_format, content, cause):
    Path("odd.txt").write_bytes(content)
    with pytest.raises(UserError, match=f"odd.txt.*{cause}"):
        list(processor_of(params_for(["odd.txt"], input_format=input_format)))
