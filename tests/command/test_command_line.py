import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from support import (
    PREPARING_SCRIPTS,
    ROOT,
    TINY,
    TINY_EOS,
    TINY_FILE,
    copy_of,
    data_of,
    h5_ids,
    ids_of,
    manifest_of,
    run,
    write_jsonl,
)

SAMPLE = ROOT / "lmprep_common" / "sample"
# The recipe for a mix is run with the tests of mixing.
PREPARING_RECIPES = [
    path for path in sorted(ROOT.glob("conf/experiment/*.yaml")) if "mix_tokens" not in path.read_text()
]


@pytest.mark.slow
@pytest.mark.parametrize("script", PREPARING_SCRIPTS)
def test_without_arguments_a_script_runs_its_sample(script):
    printed = run(script)
    (folder,) = Path("outputs", script).iterdir()
    assert manifest_of(folder)["streams"][0]["counts"]["written"] == sample_size(script) and str(folder) in printed


def sample_size(script):
    if script == "prepare_openwebtext":
        size = 0
        for path in SAMPLE.glob("openwebtext/*"):
            with tarfile.open(path) as archive:
                size += sum(member.isfile() for member in archive)
        return size
    files = SAMPLE.glob("wiki/*/*" if script == "pre_tokenize_data" else "documents.jsonl")
    return sum(len(path.read_bytes().splitlines()) for path in files)


def test_help_shows_defaults_and_long_comments_in_words():
    printed = " ".join(run("prepare_megatron", "--help").split())
    assert "${" not in printed and "normalizer=(NFC with ftfy, else null)" in printed and " tokenizer=gpt2 " in printed
    assert "cluster.max_requeues=20 How often a task may run out of time. A preemption counts too" in printed


def test_a_group_of_ones_own_is_added_with_a_plus_and_hydras_short_flags_work():
    Path("my conf/inputs").mkdir(parents=True)
    Path("my conf/inputs/recorded.yaml").write_text("# @package _global_\ninput: [in.jsonl]\n")
    write_jsonl("in.jsonl", ["text"])
    run("preprocess_pile", "-cd", "my conf", TINY, "-r", "+inputs=recorded", "output_dir=out", "workers=0")
    assert h5_ids("out") == [*ids_of("text", TINY_FILE), TINY_EOS]


@pytest.mark.parametrize("script", sorted(path.stem for path in ROOT.glob("scripts/[a-z]*.py")))
def test_help_explains_every_key(script):
    keys = re.findall(r"^  ([\w.]+)=.*\n( {6}\S)?", run(script, "--help").split("Presets:")[0], re.MULTILINE)
    assert len(keys) > 10 and [key for key, explanation in keys if not explanation] == []


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("wrld_size=3", "Did you mean world_size?"),
        ("+wrld_size=3", "Did you mean world_size?"),
        ("eos_id=3", "Did you mean tokenizer.eos_id?"),
        ("--no-ftfy", "Did you mean --no_ftfy?"),
        ("corpus.jsonl", "write input=corpus.jsonl"),
        ("dataset=pil", "'dataset/pil' Available options in 'dataset': c4 "),
        ("dataset=pile", "data/pile/train. Get the corpus from https://"),
        ("workers=many", "could not be converted to Integer for the key workers"),
        ("normalizer=nfc", "null, NFC, NFKC"),
        ("detach=true", "needs cluster=slurm"),
        ("ngram=3,4", "Add -m"),
        ("--cfg=jobs", "invalid choice"),
        ("input=gone\x1b[2J", r"gone\x1b[2J"),
        ("rank=1", "below world_size=1"),
    ],
)
def test_a_mistake_gets_one_message(argument, message, monkeypatch):
    monkeypatch.delenv("LMPREP_DATA", raising=False)
    printed = run("preprocess_pile", argument, fails=True)
    assert message in printed and printed.startswith("error: ") and printed.count("\n") == 1


ODD_NAME = "a b=c [1] (中文),'x' #${y}"


@pytest.mark.parametrize(("name", "sweep"), [("2024_10", ["-m"]), (ODD_NAME, []), (ODD_NAME, ["-m"])])
def test_odd_paths_work_as_typed(name, sweep):
    write_jsonl(f"{name}/in.jsonl", ["text"])
    run("preprocess_pile", f"input={name}", TINY, *sweep, f"output_dir={name}0")
    assert h5_ids(f"{name}0") == [*ids_of("text", TINY_FILE), TINY_EOS]


def test_a_sweep_writes_to_readable_folders_that_single_runs_share():
    run("preprocess_pile", "-m", "tokenizer=gpt2,t5", "ftfy=false", "workers=0", "engine=reference")
    assert sorted(os.listdir("outputs/preprocess_pile")) == ["sample_gpt2_ftfy-false", "sample_t5_ftfy-false"]
    assert "already finished" in run("preprocess_pile", "ftfy=false", "tokenizer=t5", "workers=1")


def test_output_dir_may_name_a_swept_preset():
    run("prepare_megatron", "tokenizer=gpt2,t5", TINY, "workers=0", "output_dir=out/${dataset}-${tokenizer}", "-m")
    assert sorted(os.listdir("out")) == ["sample-gpt2", "sample-t5"]


def test_a_copy_gains_a_key_and_a_filter_with_no_other_change():
    write_jsonl("in.jsonl", [{"text": "kept", "meta": {"score": 3}}, {"text": "poor", "meta": {"score": 1}}])
    body = ["if fields['meta']['score'] < settings.min_score:", "    return lm.Drop('low score')"]
    script = copy_of("preprocess_pile", "elsewhere", body, "min_score: int = 0", name="scored.py")
    run(script, "input=../in.jsonl", TINY, "min_score=2", cwd="elsewhere")
    (folder,) = Path("elsewhere/outputs/scored").glob("in_tiny_min_score-2*")
    assert h5_ids(folder) == [*ids_of("kept", TINY_FILE), TINY_EOS]
    assert manifest_of(folder)["streams"][0]["counts"]["dropped"] == {"low score": 1}


def test_the_command_line_wins_over_a_preset_and_a_preset_over_the_default():
    assert "normalizer: NFC\n" in run("preprocess_pile", "dataset=pile", "--cfg", "job")
    assert "normalizer: null\n" in run("preprocess_pile", "normalizer=null", "dataset=pile", "--cfg", "job")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", PREPARING_RECIPES, ids=lambda path: path.stem)
def test_every_recipe_runs_by_the_command_at_its_top(recipe):
    import pyarrow.json
    import pyarrow.parquet
    import zstandard

    for folder in ("pile/train", "fineweb_edu"):
        Path("data", folder).mkdir(parents=True)
    Path("data/pile/train/00.jsonl.zst").write_bytes(zstandard.compress((SAMPLE / "documents.jsonl").read_bytes()))
    pyarrow.parquet.write_table(pyarrow.json.read_json(SAMPLE / "documents.jsonl"), "data/fineweb_edu/0.parquet")
    shutil.copytree(SAMPLE / "wiki", "data/wiki_zh")
    script, *arguments = re.search(r"# +python scripts/(.*)", recipe.read_text())[1].split()
    run(script.removesuffix(".py"), *arguments, "cluster=local", "world_size=2", env={"LMPREP_DATA": "data"})
    outputs = list(Path("outputs", script.removesuffix(".py")).iterdir())
    assert len({str(data_of(folder)) for folder in outputs}) == (3 if "tokenizers" in recipe.stem else 1)
    assert all("lmprep_common" not in manifest_of(folder)["input_root"] for folder in outputs)
