import gzip
import json
import os
import random
import re
import shutil
import subprocess
import sys
import zlib
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import (
    DOCS,
    EOS,
    GOLDEN,
    ROOT,
    TINY,
    TINY_FILE,
    copy_of,
    data_of,
    documents_in,
    ids_of,
    made_up_texts,
    manifest_of,
    reference,
    run,
    write_jsonl,
)

SCRIPT = "inspect_tokens"
RELEASE = ROOT / "tests" / "released" / "0.1"
pytestmark = pytest.mark.xdist_group("inspect")


def findings_in(*arguments):
    printed = run(SCRIPT, *arguments, "action=verify", "json=true", fails=True)
    return json.JSONDecoder().raw_decode(printed)[0]


def problems_in(*arguments):
    return findings_in(*arguments)["problems"]


def json_lines(*arguments, **options):
    return list(map(json.loads, run(SCRIPT, *arguments, "json=true", **options).splitlines()))


def in_a_shell(command):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(command, shell=True, check=True, cwd="/", env=os.environ | {"PATH": path})


@pytest.fixture(scope="module")
def outputs(prepared):
    """A folder for each format: three as the scripts write them, and two shuffled exports."""
    options = ["format=nanogpt,llmc", "shuffle=true", "val_fraction=0.3", "token_per_file=5000", "output_dir=${format}"]
    run("export_tokens", "input=prepare_megatron", *options, "-m", cwd=prepared.folder)
    names = {"hdf5": "preprocess_pile", "megatron": "prepare_megatron", "npy": "pre_tokenize_data"}
    return {format: prepared.folder / names.get(format, format) for format in [*names, "nanogpt", "llmc"]}


def test_summary(outputs, prepared):
    facts = json.loads(run(SCRIPT, f"input={outputs['megatron']}", "json=true"))
    assert (facts["documents"], facts["tokens"]) == (300, sum(map(len, prepared.documents)))
    assert (facts["state"], facts["dtype"], facts["markers"]["after"]) == ("finished", "uint16", [50256])
    assert facts["trainer"] == f"--data-path {outputs['megatron']}/corpus_text_document --split 100,0,0"
    assert re.search(r"documents +37\n", run(SCRIPT, f"input={GOLDEN}/megatron/merged"))
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_summary_of_an_unfinished_job_gives_the_command_that_finishes_it():
    for name in "ab":
        write_jsonl(f"my in/{name}.jsonl", [name])
    run("preprocess_pile", "input=my in", TINY, "output_dir=out", "rank=0", "world_size=2")
    facts = json.loads(run(SCRIPT, "input=out", "json=true"))
    assert (facts["state"], facts["missing"], facts["done"][:5]) == ("unfinished", ["b.jsonl"], "50.0%")
    assert "not finished" in run(SCRIPT, "input=out", "action=verify", fails=True)
    in_a_shell(facts["finish"])
    assert manifest_of("out")["streams"][0]["counts"]["written"] == 2


def test_each_split_of_a_mix_has_its_own_shares():
    sources = []
    for seed, (name, count) in enumerate([("web", 200), ("code", 40), ("rare", 1)]):
        write_jsonl(f"{name}.jsonl", made_up_texts(count, seed))
        run("prepare_megatron", f"input={name}.jsonl", TINY, "workers=0", f"output_dir={name}")
        sources += [f"sources.{name}.input={name}", f"sources.{name}.weight=1", f"sources.{name}.max_epochs=99"]
    run("mix_tokens", *sources, "total_tokens=3000", "val_fraction=0.2", "output_dir=mix")
    train, val = json.loads(run(SCRIPT, "input=mix", "json=true"))
    for facts, split in [(train, "train"), (val, "val")]:
        tokens = Counter()
        for ids in documents_in("mix", "megatron", split):
            tokens[["web", "code", "rare"][int(reference(TINY_FILE).decode(ids)[5])]] += len(ids)
        assert {share["name"]: share["got"] for share in facts["mix"]} == tokens
        assert [share["share"] for share in facts["mix"]] == pytest.approx(
            [tokens[share["name"]] / tokens.total() for share in facts["mix"]], abs=1e-4
        )
    assert val["without_validation"] == ["rare"]
    printed = run(SCRIPT, "input=mix/val")
    assert "no validation document from rare" in printed and "epochs" not in printed

    run("mix_tokens", *sources, "total_tokens=3000", "val_fraction=0.2", "val_by_source=true", "output_dir=apart")
    assert json.loads(run(SCRIPT, "input=apart/val/code", "json=true"))["tokens"] == tokens["code"]
    assert len(json.loads(run(SCRIPT, "input=apart/val", "json=true"))) == 2


def flip(first, second):
    data = bytearray(first.read_bytes())
    data[-7] ^= 1
    first.write_bytes(data)


def cut(first, second):
    os.truncate(first, first.stat().st_size - 2)


def remove(first, second):
    first.unlink()


def swap(first, second):
    first.rename("aside")
    second.rename(first)
    Path("aside").rename(second)


def test_verify_catches_every_damage_to_every_format(outputs):
    printed = run(SCRIPT, f"input=[{','.join(map(str, outputs.values()))}]", "action=verify")
    assert "not checked" not in printed and printed.count("tokenized again") == 7
    assert printed.count("counts (train)") == printed.count("reference libraries (val)") == 2
    damaged = []
    for format, folder in outputs.items():
        streams = manifest_of(folder)["streams"]
        first, second, *_ = [name for stream in streams for name in stream["files"]]
        for damage in (flip, cut, remove, swap):
            for number, name in enumerate([first, second, streams[0]["table"]]):
                copy = shutil.copytree(folder, Path("copies", f"{format}-{damage.__name__}-{number}").absolute())
                damage(copy / name, copy / (first if number else second))
                damaged.append(str(copy / name))
    problems = problems_in("input=copies/*")
    assert [path for path in damaged if not any(problem.startswith(path) for problem in problems)] == []


def test_verify_catches_a_changed_source_of_the_same_size_and_time(outputs, prepared):
    source = prepared.folder / "in" / "b.jsonl"
    original = source.read_bytes()
    try:
        source.write_bytes(original.replace(b"Text 0-200 ", b"Test 0-200 "))
        os.utime(source, (0, 0))
        problems = problems_in(f"input=[{','.join(map(str, outputs.values()))}]", "samples=0")
        assert problems == [f"{source} has changed since it was tokenized"] * 5
        source.unlink()
        assert re.search("not checked .*b.jsonl", run(SCRIPT, f"input={outputs['hdf5']}", "action=verify"))
    finally:
        source.write_bytes(original)
        os.utime(source, (0, 0))


@pytest.mark.slow
def test_verify_catches_wrong_tokens_under_right_checksums_and_its_repair_works():
    write_jsonl("in.jsonl", ["Collider gazed informants", "second text"])
    run("prepare_megatron", "input=in.jsonl", "output_dir=right", "prefix=a b")
    faults = {"ids": (0, 7, "document 0 is not"), "markers": (-1, 7, "lacks its"), "range": (0, 60000, "outside the")}
    for name, (place, token, _) in faults.items():
        folder = shutil.copytree("right", Path("my out", name))
        (file,), (path,), manifest = folder.glob("*.bin"), folder.glob("*manifest.json"), manifest_of(folder)
        ids = np.fromfile(file, "<u2")
        ids[place] = token
        ids.tofile(file)
        next(each for each in manifest["outputs"] if each["name"] == file.name)["crc32"] = f"{zlib.crc32(ids):08x}"
        path.write_text(json.dumps(manifest))
    os.truncate(shutil.copytree("right", Path("my out", "cut")) / file.name, 4)
    found = findings_in("input=my out/*")
    for name, (_, _, message) in faults.items():
        assert any(f"out/{name}/" in problem and message in problem for problem in found["problems"])
    assert len(found["repairs"]) == 4
    for name in ("cut", "ids"):
        in_a_shell(next(command for command in found["repairs"] if f"out/{name}/" in command))
        assert data_of(f"my out/{name}") == data_of("right")


@pytest.mark.slow
def test_verify_says_what_it_cannot_check_of_a_copy_and_runs_no_script():
    write_jsonl("in.jsonl", ["Collider gazed informants", "second text"])
    own = "lm.encode_with(lambda text: [tokenizer.encode(text)[::-1] + 10000], tokenizer, is_separated=True)"
    shipped = re.search(r"lm\.encode\(.*?\)", (ROOT / "scripts" / "preprocess_pile.py").read_text())[0]
    copies = {
        "new": copy_of("preprocess_pile", "new", replace={shipped: own}),
        "editor": copy_of("preprocess_pile", "editor", ["Path('ran').touch()", "text = text.upper()"]),
    }
    for name, script in copies.items():
        run(script, "input=in.jsonl", f"output_dir=out/{name}")
    Path("ran").unlink()
    printed = run(SCRIPT, "input=out/*", "action=verify")
    assert len(re.findall("not checked +2 sampled .*edits texts or has its own encoding", printed)) == 2
    assert re.search("not checked .*out/new.* outside the vocabulary", printed)
    assert "tokenized again" not in printed and not Path("ran").exists()


@pytest.mark.slow
def test_verify_follows_sentences_padding_lines_and_text(punkt):
    options = ["split_sentences=true", "ftfy=true", "json_keys=[text,title]", "need_pad_id=true", "special_tokens=text"]
    run(
        "prepare_megatron",
        f"input={DOCS}",
        *options,
        "dataset_impl=lazy,retmmap",
        "output_dir=out/${dataset_impl}",
        "-m",
    )
    Path("in.txt").write_text("same\n same \n\nsame")
    run("pre_tokenize_data", "input=in.txt", "tokenizer=roberta", "add_bos_token=true", "output_dir=out/lines")
    run("prepare_openwebtext", "shuffle=true", "output_dir=out/text")
    assert run(SCRIPT, "input=out/*", "action=verify").count("tokenized again") == 5


def test_verify_takes_a_separator_before_a_document_for_no_bos():
    write_jsonl("in.jsonl", ["<|endoftext|>A text that starts with the separator."])
    run("prepare_megatron", "input=in.jsonl", TINY, "special_tokens=match", "workers=0", "output_dir=out")
    run("export_tokens", "input=out", "format=llmc", "output_dir=llmc")
    assert "1 documents, tokenized again" in run(SCRIPT, "input=llmc", "action=verify", "workers=0")


def test_verify_of_other_tools_files_says_what_it_can():
    assert "not checked  checksums" in run(SCRIPT, f"input={GOLDEN}/nemo/*_text_document.idx", "action=verify")
    for name in ("offset", "cut"):
        Path(name).mkdir()
        for ending in ("bin", "idx"):
            shutil.copy(GOLDEN / "nemo" / f"mmap_text_document.{ending}", f"{name}/x.{ending}")
    with open("offset/x.idx", "r+b") as index:
        index.seek(34 + 4 * 19 + 8)
        index.write(b"\1")
    os.truncate("cut/x.bin", 100)
    np.save("wrapped.npy", np.array([5, 40_000]).astype(np.int16))
    problems = "\n".join(problems_in("input=[offset,cut,wrapped.npy]"))
    assert all(text in problems for text in ("offset/x.idx has offsets", "cut/x.bin has 50", "wrapped.npy holds"))


@pytest.mark.parametrize("format", ["hdf5", "megatron", "npy", "nanogpt", "llmc"])
def test_show_names_the_source_line_of_a_token(outputs, prepared, format):
    shutil.copytree(outputs[format], "moved")
    documents = documents_in("moved", format)
    path = {"nanogpt": "moved/train.bin", "llmc": "moved/corpus_train"}.get(format, "moved")
    start = sum(map(len, documents[:170]))
    printed = run(SCRIPT, f"input={path}", "action=show", f"token=[{start},{start - 1}]")
    for answer, number in zip(re.findall("^Token .*", printed, re.M), [170, 169], strict=True):
        assert f"document {number} " in answer and answer.endswith(prepared.lines[tuple(documents[number])])


def test_show_draws_from_each_split_but_a_place_needs_one(outputs):
    passages = json_lines(f"input={outputs['nanogpt']}", "action=show", "count=1")
    assert [Path(passage["output"]).name for passage in passages] == ["train.bin", "val.bin"]
    assert "Name one" in run(SCRIPT, f"input={outputs['nanogpt']}", "document=0", fails=True)


def test_counts_that_do_not_balance_are_given(outputs):
    manifest = manifest_of(shutil.copytree(outputs["hdf5"], "odd"))
    manifest["streams"][0]["counts"]["read"] += 1
    Path("odd/manifest.json").write_text(json.dumps(manifest))
    assert "301 records were read or repeated, but 300 written" in problems_in("input=odd")[0]


def test_show_decodes_and_disarms_control_characters():
    texts = ["red \x1b[31m \x9b2J \r \u202e 中文\n└ fake", *made_up_texts(3)]
    write_jsonl("in/odd\x1b.jsonl", texts)
    run("prepare_megatron", "input=in", "output_dir=out")
    printed = run(SCRIPT, "input=out", "action=show", "document=0")
    assert "│ red \\x1b[31m \\x9b2J \\r \\u202e 中文\n│ └ fake<|endoftext|>\n└" in printed and "\x1b" not in printed
    assert run(SCRIPT, "input=out", "action=show", "count=2").count("┌ document") == 2
    assert "no token 99999" in run(SCRIPT, "input=out", "action=show", "token=99999", fails=True)
    np.save("theirs.npy", ids_of("one two three"))
    assert "one⟦ two⟧ three" in run(SCRIPT, "input=theirs.npy", "tokenizer=gpt2", "action=show", "token=1")


def test_show_as_json_gives_each_token_of_a_list_its_document(outputs, prepared):
    owners = [number for number, ids in enumerate(prepared.documents) for _ in ids]
    ids = [token for document in prepared.documents for token in document]
    offsets = [len(ids) - 1, 0, *random.Random(0).sample(range(1, len(ids) - 1), 40)]
    given = f"token=[{','.join(map(str, offsets))}]"
    passages = json_lines(f"input={outputs['hdf5']}", given, "context=5")
    for offset in offsets:
        own, low = [passage for passage in passages if passage["token"] == offset], max(0, offset - 5)
        assert [token for each in own for token in each["parts"][0]["ids"]] == ids[low : offset + 6]
        assert [each["document"] for each in own] == sorted(set(owners[low : offset + 6]))
        assert {each["id"] for each in own} == {ids[offset]}
    for each in passages:
        assert f"{each['file']}, line {each['line']}" == prepared.lines[tuple(prepared.documents[each["document"]])]
        assert each["parts"][0]["text"] == reference().decode(each["parts"][0]["ids"], skip_special_tokens=False)


@pytest.mark.slow
@pytest.mark.parametrize("pack", [False, True])
def test_show_retraces_the_step_of_the_real_sampler_without_torch(outputs, prepared, pack):
    from lmprep_common.loaders import GlobalBatchSampler, TokenDataset

    path = "packed" if pack else outputs["hdf5"]
    if pack:
        run("export_tokens", f"input={outputs['hdf5']}", "format=npy", "pack=65", "output_dir=packed")
    dataset = TokenDataset(path, 64)
    sampler = GlobalBatchSampler(dataset, 24, seed=7)
    batches = [*sampler, *sampler]
    Path("torch.py").write_text("raise RuntimeError")
    for step in (2, len(batches) - 1):
        keys = f"input={path}", f"step={step}", "sequence_length=64", "global_batch_size=24", "random_seed=7"
        passages = json_lines(*keys, env={"PYTHONPATH": Path.cwd()})
        assert list(dict.fromkeys(passage["sample"] for passage in passages)) == batches[step]
        for index in batches[step]:
            sample, own = dataset[index], [passage for passage in passages if passage["sample"] == index]
            size = 1 + int(sample["loss_mask"].nonzero().max()) if pack else 64
            expected = [sample["input_ids"][0].item(), *sample["labels"][:size].tolist()]
            assert [token for each in own for token in each["parts"][0]["ids"]] == expected
        by_origin = {origin: f" {' '.join(map(str, ids))} " for ids, origin in prepared.lines.items()}
        assert all(f" {' '.join(map(str, p['parts'][0]['ids']))} " in by_origin[p["origin"]] for p in passages)
    if pack:
        assert f"packed     {len(dataset)} rows of 65" in run(SCRIPT, "input=packed")
        assert "sequence_length=64" in run(SCRIPT, *keys[:2], "sequence_length=65", keys[3], fails=True)
    else:
        assert f"Step {step} (in epoch 1) has sample {batches[step][0]}:\n┌ document" in run(SCRIPT, *keys)
        assert "global_batch_size" in run(SCRIPT, *keys[:3], fails=True)


def test_show_marks_the_trained_spans():
    turns = [("user", "Hi"), ("assistant", "Hello 中文"), ("user", "Bye"), ("assistant", "See you")]
    write_jsonl("in.jsonl", [{"messages": [{"role": role, "content": text} for role, text in turns]}])
    run("prepare_chat", "input=in.jsonl", "output_dir=out")
    assert re.findall("«(.*?)»", run(SCRIPT, "input=out", "document=0")) == [
        "Hello 中文<|im_end|>",
        "See you<|im_end|>",
    ]
    (mask,) = (np.fromfile(path, "u1").tolist() for path in Path("out").glob("*.mask"))
    assert json_lines("input=out", "document=0")[0]["parts"][0]["mask"] == mask
    assert "«⟦Hello⟧ " in run(SCRIPT, "input=out", f"token={mask.index(1)}")


def test_damage_is_named_by_file_and_cause(outputs):
    Path("wrapped").mkdir()
    np.save("wrapped/a.npy", np.array([6, 5], np.int16))
    np.save("wrapped/b.npy", np.array([5, 40_000, 7]).astype(np.int16))
    assert re.search("wrapped/b.npy .*wrapped", run(SCRIPT, "input=wrapped", "tokenizer=gpt2", "token=1", fails=True))
    np.save("large.npy", [*ids_of("one"), 60_000, *ids_of(" two"), EOS])
    assert "│ one<id 60000> two" in run(SCRIPT, "input=large.npy", "tokenizer=gpt2", "document=0")

    with h5py.File("theirs.h5", "w") as file:
        data = file.create_dataset("data", data=np.arange(9000, dtype="u2"), chunks=(3000,), compression="gzip")
        offset = data.id.get_chunk_info(1).byte_offset
    with open("theirs.h5", "r+b") as file:
        file.seek(offset + 20)
        file.write(bytes(100))
    assert "theirs.h5 is damaged" in run(SCRIPT, "input=theirs.h5", "token=4000", fails=True)

    cut(shutil.copytree(outputs["hdf5"], Path("cut")) / "documents.table", None)
    assert re.search("cut/documents.table has .* bytes, not", run(SCRIPT, "input=cut", fails=True))


def test_dropped_lists_every_document_also_of_earlier_jobs():
    item = "which river runs through the old stone town by the lantern of the north gate"
    write_jsonl("test.jsonl", ["an item that no document has, though it has its thirteen words and more", item])
    generator, expected, duplicates = random.Random(0), [], []
    kinds = {
        "too few words": '{"text": "short"}',
        "broken JSON": '{"text": ',
        "contaminated": json.dumps({"text": f"Quiz: {item.upper()}?"}),
        None: '{"text": "one of those that are kept"}',
    }
    Path("in").mkdir()
    for name, opened in [("a.jsonl", open), ("b\x1b.jsonl.gz", gzip.open)]:
        reasons = generator.choices(list(kinds), k=200)
        with opened(f"in/{name}", "wt") as file:
            file.writelines(f"{kinds[reason]}\n" for reason in reasons)
        expected += [(os.path.abspath(f"in/{name}"), n, reason) for n, reason in enumerate(reasons, 1) if reason]
        duplicates += [(os.path.abspath(f"in/{name}"), n, "duplicate") for n, why in enumerate(reasons, 1) if not why]
    keys = "input=in", "min_words=3", "on_bad_record=skip", "decontaminate=test.jsonl", "batch_bytes=1024", TINY
    run("filter_example", *keys, "output_dir=first")
    run("export_tokens", "input=first", "dedup=true", "format=megatron", "output_dir=second")

    records = json_lines("input=second", "action=dropped")
    listed = [(each["file"], each["line"], each["reason"]) for each in records if "line" in each]
    assert listed[: len(expected)] == expected and sorted(listed[len(expected) :]) == duplicates[1:]
    details = {each["detail"] for each in records if each.get("reason") == "contaminated"}
    assert len(details) == 1 and details.pop().endswith("test.jsonl, line 2")
    printed = run(SCRIPT, "input=[first,second]", "action=dropped")
    assert "b\\x1b.jsonl.gz, line {1}: {2}".format(*expected[-1]) in printed and "bad_records.log says" in printed
    assert len(re.findall("^/", printed, re.M)) == len(listed)
    counts = Counter(reason for _, _, reason in expected)
    assert re.search(
        f"from .*first, by filter_example.*{counts['contaminated']} dropped: cont", run(SCRIPT, "input=second")
    )

    flip(Path("first/dropped.table"), None)
    assert "dropped.table does not match its checksum" in run(SCRIPT, "input=first", "action=dropped", fails=True)
    run("filter_example", *keys, "min_words=4", "output_dir=first", "overwrite=true")
    earlier, *_ = json_lines("input=second", "action=dropped")
    assert earlier["dropped"] == counts and "moved or replaced" in earlier["note"]


def test_dropped_says_what_an_output_without_a_table_of_drops_knows():
    printed = run(SCRIPT, f"input=[{RELEASE}/outputs/skipped,{RELEASE}/outputs/filtered]", "action=dropped")
    assert re.search("filtered dropped .* too few words: this output lists only bad records", printed)
    assert "bad.jsonl, line 3: broken JSON: Unterminated string" in printed
    printed = run(SCRIPT, f"input=[{RELEASE}/outputs/export-npy,{GOLDEN}/megatron/merged]", "action=dropped")
    assert "no record of earlier jobs" in printed and "merged: it has no manifest" in printed
