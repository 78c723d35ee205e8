import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from lmprep_common.inspect.recipe_places import at_commit
from released.freeze import copy_input
from support import (
    GPT2,
    ROOT,
    TINY,
    TINY_EOS,
    copy_of,
    data_of,
    hub_file,
    made_up_texts,
    manifest_of,
    megatron_documents,
    run,
    write_jsonl,
)

ITEM = "which river runs through the old stone town by the lantern of the north gate"
HOSTILE = '$(touch pwned) `touch pwned` \'; touch pwned # ${oc.env:HOME} \\ 中\n"x"'


def write_recipe(output, folder="recipe", **options):
    return run("inspect_tokens", f"input={output}", "action=recipe", f"output_dir={folder}", **options)


def reproduce(recipe, *words, fails=False, cwd="."):
    """As a colleague runs it: with an empty home, and so no cache of the Hub, and none of our variables."""
    variables = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HOME": os.getcwd(), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        ["sh", f"{recipe}/reproduce.sh", *words, "workers=0"], capture_output=True, text=True, env=variables, cwd=cwd
    )
    printed = done.stdout + done.stderr
    assert bool(done.returncode) == fails and "Traceback" not in printed, printed
    return printed


def texts_in(folder):
    return {str(path): path.read_text(errors="replace") for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_study_is_rebuilt_elsewhere_to_the_same_bytes_and_a_changed_record_is_named():
    """Filtered documents and a script with a helper, swept, mixed with a split, and exported."""
    lab = Path("lab").absolute()
    web = [{"text": text, "score": number % 4} for number, text in enumerate([*made_up_texts(150, 1), "x", ITEM])]
    write_jsonl(lab / "raw/web/part.jsonl", web)
    write_jsonl(lab / "raw/code/part.jsonl", [*made_up_texts(150, 2), {"title": "a bad record"}])
    write_jsonl(lab / "evals/test.jsonl", [ITEM])
    (lab / "banned.txt").write_text("über lantern,\n")
    (lab / "rules").mkdir()
    (lab / "rules/words.py").write_text("def is_bad(text, banned):\n    return banned.strip() in text\n")
    body = [
        "from rules.words import is_bad",
        "if len(text.split()) < settings.min_words: return lm.Drop('short')",
        "if is_bad(text, open(settings.banned).read()): return lm.Drop('banned')",
    ]
    script = copy_of(
        "prepare_megatron", lab, body, "banned: str = lm.tracked_file('banned.txt')\n    min_words: int = 1"
    )
    run("filter_documents", "input=raw/web", "where_min.score=1", "workers=0", "output_dir=kept", cwd=lab)
    shared = ["tokenizer=gpt2", "workers=0"]
    sweep = ["min_words=2,9", "output_dir=tokens/web-${min_words}", "-m"]
    run(script, "input=kept", "decontaminate=evals", *shared, *sweep, cwd=lab)
    run("prepare_megatron", "input=raw/code", "on_bad_record=skip", *shared, "output_dir=tokens/code", cwd=lab)
    sources = ["sources.web.input=tokens/web-9", "sources.web.weight=3", "sources.code.input=tokens/co*"]
    uneven = "uneven_decontamination=true"
    run("mix_tokens", *sources, "sources.code.weight=1", "val_fraction=0.1", uneven, "output_dir=mix", cwd=lab)
    run("export_tokens", "input=mix", uneven, "format=hdf5", "output_dir=final", cwd=lab)
    assert {"banned", "contaminated"} <= set(manifest_of(lab / "tokens/web-9")["streams"][0]["counts"]["dropped"])

    write_jsonl(lab / "raw/code/later.jsonl", ["A page that came afterwards."])
    shutil.move(lab / "final", "given")
    write_recipe("given", "my recipe")
    shutil.copytree(lab / "raw", "their [data], 2031", copy_function=shutil.copy)
    shutil.rmtree(lab)
    assert [name for name, text in texts_in("my recipe").items() if os.getcwd() in text] == []
    commands = Path("my recipe/reproduce.sh").read_text()
    assert "min_words=9" in commands and "2,9" not in commands and Path(hub_file(GPT2)).parent.name in commands
    assert f"tokenizers=={version('tokenizers')}\n" in Path("my recipe/requirements.txt").read_text()

    Path("far").mkdir()
    printed = reproduce("../my recipe", "../their [data], 2031", cwd="far")
    assert "with the recorded checksums" in printed
    assert data_of("far/rebuilt/output") == data_of("given")
    run("inspect_tokens", "input=far/rebuilt/output", "action=verify", "workers=0")

    changed = Path("their [data], 2031/code/part.jsonl").absolute()
    changed.write_bytes(changed.read_bytes().replace(b"Text 2-70 ", b"Test 2-70 "))
    printed = reproduce("my recipe", "their [data], 2031", "again", fails=True)
    assert f"{changed} is different" in printed and "web/part" not in printed and not Path("again").exists()


@pytest.mark.slow
def test_values_stay_text_and_a_folder_of_one_file_stays_a_folder():
    body = ["assert settings.label == " + repr(HOSTILE)]
    script = copy_of("pre_tokenize_data", "lab", body, "label: str = ''")
    Path("lab/experiment").mkdir()
    spelled = json.dumps(HOSTILE.replace("${", "\\${"))
    Path("lab/experiment/odd.yaml").write_text(f"# @package _global_\nlabel: {spelled}\n")
    write_jsonl("raw/$(touch pwned) ${x}.jsonl", made_up_texts(20))
    keys = ["--config-dir", "lab", "experiment=odd", "input=raw", "token_per_file=300"]
    run(script, *keys, TINY, "workers=0", "output_dir=out")
    write_recipe("out")
    reproduce("recipe", "raw")
    assert not list(Path().rglob("pwned"))
    assert len(list(Path("out").glob("*.npy"))) > 1 and data_of("rebuilt/output") == data_of("out")


@pytest.mark.parametrize("revision", ["", "@main", "@refs/convert/parquet"])
def test_a_file_on_the_hub_is_pinned_to_its_commit(revision):
    assert at_commit(f"hf://datasets/a/b{revision}/en/0.gz", "f00d") == "hf://datasets/a/b@f00d/en/0.gz"
    assert at_commit("s3://bucket/a/b/0.gz", "etag") == "s3://bucket/a/b/0.gz"


@pytest.mark.slow
def test_outputs_of_the_last_release_are_rebuilt():
    folder = ROOT / "tests" / "released" / "0.2"
    copy_input(folder, Path())
    for name in ("filtered", "no-bos"):
        write_recipe(folder / "outputs" / name, name)
        assert "with the recorded checksums" in reproduce(name, "input", f"from-{name}")


def test_a_recipe_replaces_nothing_and_writes_only_inside_its_folder():
    Path("token.txt").write_text("SECRET")
    run(copy_of("prepare_megatron", ".", fields="login: str = 'token.txt'"), TINY, "workers=0", "output_dir=out")
    before = data_of("out")
    assert "holds other files" in write_recipe("out", "out", fails=True)
    assert data_of("out") == before
    write_recipe("out")
    assert "not in it    token.txt (for login)" in write_recipe("out")
    assert not any("SECRET" in text for text in texts_in("recipe").values())
    Path("recipe/reproduce.sh").write_text("# edited")
    assert "holds other files" in write_recipe("out", fails=True)

    (tokens,) = Path("out").glob("*.bin")
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert "does not match its checksum" in run(
        "inspect_tokens", "input=out", "action=compare", "other=recipe", fails=True
    )

    manifest = manifest_of("out")
    for name in ("../../../escaped.py", os.path.abspath("escaped.py")):
        manifest["script"]["helpers"] = {name: "print()"}
        Path("out/corpus.manifest.json").write_text(json.dumps(manifest))
        assert "outside its folder" in write_recipe("out", "second", fails=True)
    assert not Path("second").exists() and not Path("escaped.py").exists()


@pytest.mark.slow
def test_large_named_files_evaluation_items_and_another_tools_tokens_are_raw_data():
    write_jsonl("raw/in.jsonl", [*made_up_texts(9), ITEM])
    items = write_jsonl("raw/evals/test.jsonl", [ITEM, *made_up_texts(9000, 5)])
    Path("raw/model.bin").write_bytes(bytes(2 << 20))
    np.save("raw/theirs.npy", np.array([5, 6, TINY_EOS], np.uint16))
    script = copy_of("prepare_megatron", ".", ["os.stat(settings.model)"], "model: str | None = lm.tracked_file(None)")
    keys = ["input=raw/in.jsonl", "model=raw/model.bin", "decontaminate=raw/evals"]
    run(script, *keys, TINY, "workers=0", "output_dir=ours")
    run(
        "export_tokens",
        "input=[ours,raw/theirs.npy]",
        TINY,
        f"tokenizer.eos_id={TINY_EOS}",
        "format=megatron",
        "uneven_decontamination=true",
        "output_dir=out",
    )
    write_recipe("out")
    Path("raw").rename("moved")
    reproduce("recipe", "moved")
    assert megatron_documents("rebuilt/output/corpus_text_document") == megatron_documents("out/corpus_text_document")

    Path("moved/model.bin").write_bytes(b"other")
    Path("moved/theirs.npy").unlink()
    write_jsonl("moved" / items.relative_to("raw"), ["other items"])
    printed = reproduce("recipe", "moved", fails=True)
    assert all(
        text in printed for text in ("model.bin is different", "theirs.npy is missing", "test.jsonl is different")
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "bert", "mistral", "chat"])
def test_the_recipes_tokenizer_gives_the_outputs_ids_in_transformers_and_in_a_rebuild(kind, request):
    from transformers import AutoTokenizer

    text = "The keeper wrote: naïve 中文 ☃, 12345."
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]
    write_jsonl("raw/in.jsonl", [{"text": text, "messages": messages}])
    if kind == "chat":
        keys = ["prepare_chat"]
    elif kind == "mistral":
        keys = ["prepare_megatron", f"tokenizer.path={request.getfixturevalue('real_data')}/mistral.tokenizer.model"]
    else:
        keys = ["prepare_megatron", f"tokenizer={kind}"]
    run(*keys, "input=raw", "max_unknown_share=1", "workers=0", "output_dir=out")
    write_recipe("out")
    (index,) = Path("out").glob("*.idx")
    (ids,) = megatron_documents(index.with_suffix(""))
    tokenizer = AutoTokenizer.from_pretrained("recipe/tokenizer")
    if kind == "chat":
        assert tokenizer.apply_chat_template(messages)["input_ids"] == ids
    elif kind == "bert":
        assert [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] == ids
    else:
        assert [*tokenizer.encode(text), tokenizer.eos_token_id] == ids
    if kind != "gpt2":  # the study has that. BERT lacks the snowman; the others' markers come from the configuration.
        reproduce("recipe", "raw")
        assert data_of("rebuilt/output") == data_of("out")
