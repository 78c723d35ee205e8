import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from lmprep_common.inspect.compare import _first_difference
from support import TINY, copy_of, made_up_texts, run, write_jsonl

TEXTS = made_up_texts(30)


def prepare(output, *keys, script="prepare_megatron", texts=TEXTS):
    write_jsonl(f"raw-{output}/in.jsonl", texts)
    run(script, f"input=raw-{output}", TINY, "workers=0", f"output_dir={output}", *keys)


def compare(one, other, same):
    printed = run("inspect_tokens", "action=compare", f"input={one}", f"other={other}", "json=true", fails=not same)
    found = json.JSONDecoder().raw_decode(printed)[0]
    assert found["same"] == same
    return found


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    write_jsonl(folder / "raw" / "in.jsonl", TEXTS)
    run("prepare_megatron", "input=raw", TINY, "workers=0", "output_dir=base", cwd=folder)
    return folder / "base"


def test_the_same_documents_are_the_same_data_in_any_format_but_not_once_packed(base):
    run("export_tokens", f"input={base}", "format=llmc", "token_per_file=500", "output_dir=llmc")
    assert compare(base, "llmc", same=True)["data"][0].startswith("30 documents of ")
    run("export_tokens", f"input={base}", "format=npy", "pack=64", "output_dir=packed")
    compare("packed", "packed", same=True)
    assert "only one output is packed" in compare(base, "packed", same=False)["data"][0]


def test_a_changed_record_is_named_with_its_file(base):
    prepare("other", texts=[*TEXTS[:17], TEXTS[17].replace("Text", "Test"), *TEXTS[18:]])
    found = compare(base, "other", same=False)
    assert found["causes"] == ["the input in.jsonl differs"]
    ours, theirs = found["first"]
    assert (ours["document"], theirs["origin"]) == (17, f"{Path('raw-other/in.jsonl').absolute()}, line 18")
    assert ours["text"].startswith("Text 0-17") and theirs["text"].startswith("Test 0-17")


def test_a_setting_and_code_are_named_also_of_an_earlier_job(base):
    script = copy_of("prepare_megatron", ".", ["if text.startswith('Text 0-29'): return lm.Drop('last')"])
    prepare("other", "normalizer=NFC", script=script)
    for name, source in [("a", base), ("b", "other")]:
        run("export_tokens", f"input={source}", "format=npy", f"output_dir={name}")
    printed = run("inspect_tokens", "input=a", "action=compare", "other=b", fails=True)
    assert 'in job 1 of 2 (prepare_megatron), the setting normalizer is null and "NFC"' in printed
    assert "the code of the script prepare_megatron differs" in printed
    assert "the first to differ is document 29" in printed and "│ Text 0-29" in printed and ": nothing" in printed


def test_the_files_are_read_and_not_only_their_manifests(base):
    (path,) = shutil.copytree(base, Path("damaged")).glob("*.bin")
    ids = np.fromfile(path, "<u2")
    ids[-2] ^= 1
    ids.tofile(path)
    found = compare(base, "damaged", same=False)
    assert found["first"][0]["document"] == 29 and "action=verify" in found["causes"][0]


def test_the_first_difference_is_found_wherever_blocks_are_cut():
    generator = random.Random(0)
    for _ in range(500):
        one, other = ([int(generator.random() < 0.05) for _ in range(generator.randint(0, 12))] for _ in range(2))
        expected = next((n for n in range(max(len(one), len(other))) if one[n : n + 1] != other[n : n + 1]), None)
        blocks = [np.split(np.array(ids), sorted(generator.choices(range(13), k=3))) for ids in (one, other)]
        assert _first_difference(*blocks) == expected
