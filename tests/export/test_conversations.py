"""Exports of conversations: their masks, their separator, their length, and their place in a split."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from export.helpers import (
    CHAT_TOKENIZER,
    chunks,
    column,
    export,
    job,
    mix,
    packed_pieces,
    prepare,
    verified,
)

import lmprep_common.api as lm
from lmprep_common import UserError
from support import (
    ROOT,
    documents_in,
    made_up_texts,
    manifest_of,
    write_jsonl,
)

RELEASED = ROOT / "tests" / "released" / "0.2"
END_OF_TURN = 2


def test_masks_pass_through_every_format_that_holds_one(made, talks):
    source = made / "chat"
    for number, (format, pack) in enumerate([("parquet", None), ("npy", 400), ("parquet", 400), ("npy", None)]):
        opened = export(source, source := f"{number}", format, pack=pack, token_per_file=900)
        assert [
            (ids.tolist(), np.where(opened.mask(n), ids.astype(int), -100).tolist()) for n, ids in enumerate(opened)
        ] == talks
        assert any(line.startswith(f"{len(talks)} documents, tokenized again") for line in verified(source).passed)
    assert list(zip(column("0", "input_ids"), column("0", "labels"), strict=True)) == talks
    assert sorted(packed_pieces("2")) == sorted(talks)
    with pytest.raises(UserError, match="cannot hold"):
        export("0", "x", "hdf5")
    longest = max(len(ids) for ids, _ in talks)
    with pytest.raises(UserError, match=f"Give pack={longest}, or on_too_long=drop"):
        export("0", "x", "npy", pack=longest - 1)
    export("0", "x", "npy", pack=longest)


def test_olmo_has_its_bounds_masks_and_an_untrained_eos_after_conversations(made, talks, caplog):
    export(made / "chat", "olmo", "olmo", token_per_file=900)
    assert "warning" not in caplog.text
    found, files = [], sorted(Path("olmo").glob("token_ids_part_*.npy"))
    for path in files:
        ids, mask = np.fromfile(path, "<u2"), np.fromfile(str(path).replace("token_ids", "labels_mask"), bool)
        for line in gzip.decompress(path.with_suffix(".csv.gz").read_bytes()).splitlines():
            span = slice(*map(int, line.split(b",")))
            found.append((ids[span].tolist(), np.where(mask[span], ids[span].astype(int), -100).tolist()))
    assert len(files) > 1 and found == [([*ids, 0], [*labels, -100]) for ids, labels in talks]
    assert not verified("olmo").unchecked
    shutil.copytree("olmo", "theirs", ignore=shutil.ignore_patterns("*.json", "*.table", "*.saved"))
    with pytest.raises(UserError, match=r"OLMo.*dtype=uint16"):
        lm.open("theirs")
    export("theirs", "again", "parquet", dtype="uint16", **{"tokenizer.eos_id": 0})
    assert list(zip(column("again", "input_ids"), column("again", "labels"), strict=True)) == found


def test_a_separator_that_ends_turns_is_used_only_if_it_is_asked_for(made, talks, caplog):
    assert all(END_OF_TURN in ids[:-1] for ids, _ in talks)
    opened = export(made / "chat", "asked", "olmo", **{"tokenizer.eos_token": "<|im_end|>"})
    assert [ids.tolist() for ids in opened] == [[*ids, END_OF_TURN] for ids, _ in talks]
    assert "also stands inside conversations" in caplog.text

    prepare("turns", ["Plain text."], tokenizer=CHAT_TOKENIZER, **{"tokenizer.eos_id": END_OF_TURN})
    with pytest.raises(UserError, match=r"Prepare .*turns.* tokenizer\.eos_id.*<\|endoftext\|> \(0\)"):
        export([made / "chat", "turns"], "both", "olmo")
    assert not Path("both").exists()
    export([made / "chat", "turns"], "both", "olmo", **{"tokenizer.eos_id": END_OF_TURN})


@pytest.mark.slow
def test_plain_text_mixed_with_chat_is_trained_on_and_only_it_is_split(made, talks):
    both, size = [f"{made}/chat", f"{made}/prose"], max(len(ids) for ids, _ in talks)
    write_jsonl("long.jsonl", [" ".join(made_up_texts(30))])
    job("prepare_megatron", "long.jsonl", "long", tokenizer=CHAT_TOKENIZER)
    prose = documents_in(made / "prose", "megatron") + documents_in("long", "megatron")
    job("export_tokens", [*both, "long"], "both", format="npy", shuffle=True)
    export("both", "packed", "parquet", pack=size)
    expected = talks + [(piece, piece) for ids in prose for piece in chunks(ids, size)]
    assert sorted(packed_pieces("packed")) == sorted(expected)
    opened = export("packed", "olmo", "olmo")
    assert sorted(ids.tolist() for ids in opened) == sorted(prose + [[*ids, prose[0][-1]] for ids, _ in talks])
    assert not verified("packed").unchecked and not verified("olmo").unchecked
    sources = {"sources.a.input": both[0], "sources.b.input": both[1], "sources.a.weight": 1, "sources.b.weight": 1}
    job("mix_tokens", None, "mix", format="npy", pack=size, **sources, **{"sources.a.max_epochs": 3})
    assert manifest_of("mix")["streams"][0]["counts"]["repeated"] and "packed rows" in verified("mix").passed


def test_a_conversation_longer_than_a_row_is_dropped_or_truncated(made, talks):
    prompts = sorted(next(n for n, label in enumerate(labels) if label >= 0) for _, labels in talks)
    lengths = sorted(len(ids) for ids, _ in talks)
    size = lengths[len(lengths) // 2]
    fitting = [talk for talk in talks if len(talk[0]) <= size]
    export(made / "chat", "drop", "parquet", pack=size, on_too_long="drop")
    assert sorted(packed_pieces("drop")) == sorted(fitting)
    assert manifest_of("drop")["streams"][0]["counts"]["dropped"] == {"too long": len(talks) - len(fitting)}

    for size in (lengths[len(lengths) // 2], prompts[len(prompts) // 2]):  # the second leaves some with no reply
        export(made / "chat", size, "parquet", pack=size, on_too_long="truncate")
        starts = [(ids[:size], labels[:size]) for ids, labels in talks if max(labels[:size]) >= 0]
        assert sorted(packed_pieces(str(size))) == sorted(starts)
        counts = manifest_of(str(size))["streams"][0]["counts"]
        assert counts["noted"]["truncated"] == len(starts) - sum(length <= size for length in lengths)
        assert counts["dropped"].get("nothing to train on", 0) == len(talks) - len(starts)
        assert any(line.startswith(f"{len(starts)} documents, tokenized again") for line in verified(size).passed)
    assert len(starts) < len(talks)
    with pytest.raises(UserError, match="Give pack"):
        export(made / "chat", "x", "parquet", on_too_long="drop")


@pytest.mark.slow
def test_a_mix_fills_its_quotas_with_the_conversations_that_fit(made, talks):
    size = sorted(len(ids) for ids, _ in talks)[len(talks) // 2]
    sources = {"chat": {"input": made / "chat", "weight": 1}, "prose": {"input": made / "prose", "weight": 1}}
    mix(sources, "mix", format="parquet", pack=size, on_too_long="drop")
    fitting = [talk for talk in talks if len(talk[0]) <= size]
    assert sorted(piece for piece in packed_pieces("mix") if -100 in piece[1]) == sorted(fitting)
    assert [share["asked"] for share in manifest_of("mix")["mix"]] == [sum(len(ids) for ids, _ in fitting)] * 2


def test_conversations_of_an_earlier_release_merge_with_new_ones_and_none_is_in_both_splits():
    shutil.copytree(RELEASED / "outputs" / "chat", "earlier")
    keys = {"tokenizer.path": str(RELEASED / "input" / "instruct")}
    job("prepare_chat", str(RELEASED / "input" / "chats"), "new", **keys)
    expected = documents_in("new", "megatron")
    export("new", "alone", val_fraction=0.3)
    for dedup in (False, True):
        export(["earlier", "new"], dedup, val_fraction=0.3, dedup=dedup)
        train, val = (documents_in(str(dedup), "megatron", side) for side in ("train", "val"))
        assert all((ids in train) != (ids in val) for ids in expected)
        assert all(ids in val for ids in documents_in("alone", "megatron", "val"))
    assert sorted(train + val) == sorted(expected)
    sources = manifest_of("True")["streams"][0]["sources"]
    assert {source["hash_of"] for source in sources} == {"spelling", "conversation"}

    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    Path("other.jinja").write_text(template)
    job("prepare_chat", str(RELEASED / "input" / "chats"), "other", chat_template="other.jinja", **keys)
    with pytest.raises(UserError, match="Prepare them again"):
        export(["earlier", "other"], "x", val_fraction=0.5)


@pytest.fixture
def earlier_export():
    """Makes a finished export look as the earlier release left it."""

    def rewrite(folder, change):
        (path,) = Path(folder).glob("*manifest.json")
        stored = json.loads(path.read_text())
        stored["rules"] = 2
        stored.pop("checked_for", None)  # which a run that accepted it has added
        change(stored["streams"][0])
        path.write_text(json.dumps(stored))

    return rewrite


@pytest.mark.slow
def test_a_finished_export_is_refused_only_if_todays_rules_would_change_it(made, earlier_export):
    export(made / "chat", "out", "olmo", val_fraction=0.3)
    earlier_export("out", lambda info: None)
    export(made / "chat", "out", "olmo", val_fraction=0.3)
    earlier_export("out", lambda info: info["counts"].update(written=info["counts"]["written"] + 1))
    with pytest.raises(UserError, match="in both splits"):
        export(made / "chat", "out", "olmo", val_fraction=0.3)
    earlier_export("out", lambda info: info["markers"].update(after=[END_OF_TURN]))
    with pytest.raises(UserError, match=f"tokenizer.eos_id={END_OF_TURN}"):
        export(made / "chat", "out", "olmo", val_fraction=0.3)
