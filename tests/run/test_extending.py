"""New inputs for a finished output: only those are tokenized, and the result is a fresh run's."""

import shutil
from pathlib import Path

import pytest

from crashing import Task
from support import TINY, TRACING, copy_of, data_of, made_up_texts, manifest_of, run, traced, write_jsonl

DROPPING = [
    *TRACING,
    "if text.startswith('Text') and len(text) % 5 == 0:",
    "    return lm.Drop(f'reason {len(text) % 3}')",
]


def add_input(name, seed):
    path = write_jsonl(name, [{"text": f"{text}. And so on.", "title": text[:9]} for text in made_up_texts(40, seed)])
    path.write_text(path.read_text() + "{broken\n")


@pytest.mark.parametrize(
    ("script", "options", "is_linked"),
    [
        ("prepare_megatron", ["json_keys=[text,title]", "split_sentences=true", "world_size=2", "-m"], False),
        ("prepare_megatron", ["shards=true"], True),
        ("preprocess_pile", [], True),
        ("pre_tokenize_data", ["token_per_file=3000"], False),
    ],
)
def test_new_files_anywhere_in_the_order(script, options, is_linked, punkt):
    add_input("corpus/m/b.jsonl", 0)
    add_input("corpus/m/d.jsonl", 1)
    job = copy_of(script, ".", DROPPING), "input=corpus", TINY, "on_bad_record=skip", "batch_bytes=2048", *options
    run(*job, "output_dir=out")
    old, inodes = (
        data_of("out"),
        {path.stat().st_ino for path in Path("out").iterdir() if path.suffix in (".bin", ".h5")},
    )
    for seed, name in enumerate(["a.jsonl", "m/c.jsonl", "z/z.jsonl"], 2):  # the inputs' common folder changes too
        add_input(f"corpus/{name}", seed)
    assert "extend=true" in run(*job, "output_dir=out", fails=True) and data_of("out") == old
    run(*job, "output_dir=out", "extend=true", env={"TRACE": "trace"})
    assert {line.split()[1][0] for line in traced("trace")} == set("234")
    run(*job, "output_dir=fresh")
    assert data_of("out") == data_of("fresh") and manifest_of("out")["streams"] == manifest_of("fresh")["streams"]
    assert not is_linked or inodes <= {path.stat().st_ino for path in Path("out").iterdir()}


def test_the_old_output_stays_whole_and_other_changes_or_damage_are_refused():
    add_input("in/a.jsonl", 0)
    job = "prepare_megatron", "input=in", TINY, "on_bad_record=skip", "extend=true", "workers=0"
    Task(*job, "output_dir=out").succeeds()
    old = data_of(shutil.copytree("out", "damaged"))
    add_input("in/b.jsonl", 1)
    Task(*job, "output_dir=fresh").succeeds()
    assert "append_eod was true" in run(*job, "output_dir=out", "append_eod=false", fails=True)
    with open("damaged/corpus_text_document.bin", "r+b") as file:
        file.write(b"\xff")
    assert "does not match its checksum" in run(*job, "output_dir=damaged", fails=True)
    for at in ("rename .*/plan$", "rename .*/old/"):
        assert Task(*job, "output_dir=out", at=at).wait() == -9
        assert {file: data for file, data in data_of("out").items() if file[0] != "."} == old
    assert Task(*job, "output_dir=out", at="rename out/.*idx").wait() == -9
    Task(*job, "output_dir=out").succeeds()
    assert data_of("out") == data_of("fresh")
