import lzma
from pathlib import Path

import pytest

from archives import shard_of, tar_of
from support import TINY, TINY_EOS, TINY_FILE, ids_of, made_up_texts, megatron_documents, run

SCRIPT = "prepare_openwebtext"
SHARDS = {
    "urlsf_subset00-1_data.xz": shard_of(["  Title \r\n\n\tcafé\u00a0\n \nlone\rreturn", "中文"]),
    "urlsf_subset00-10_data.xz": shard_of(["", "last\n\n\n"]),
}
EXPECTED = {
    "openwebtext-prepared-00-1_data.txt": "Title\ncafé\u00a0\nlone\rreturn\n\n中文\n\n".encode(),
    "openwebtext-prepared-00-10_data.txt": b"\nlast\n\n",
}
PACKED = {"openwebtext": None} | {f"openwebtext/{name}": content for name, content in SHARDS.items()}
DOWNLOADS = {
    "folder": SHARDS | {"notes.txt": b"not a shard"},
    "tar.xz": {"openwebtext.tar.xz": lzma.compress(tar_of(PACKED))},
    "tar": {"urlsf_subset00.tar": tar_of(PACKED)},
}


def lay_out(files):
    Path("in").mkdir()
    for name, content in files.items():
        Path("in", name).write_bytes(content)


def prepared(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.txt")}


@pytest.mark.parametrize("download", DOWNLOADS)
def test_every_download_gives_the_same_utf8_in_an_ascii_locale(download):
    lay_out(DOWNLOADS[download])
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0}
    assert "copied" not in run(
        SCRIPT, "-i", "in", "--num_process", 2, "hydra.verbose=lmprep_common.run.runner", env=locale
    )
    assert prepared("openwebtext") == EXPECTED
    assert Path("openwebtext/metadata.list").read_text().split() == sorted(EXPECTED)


def test_shuffle_is_seeded_and_its_output_feeds_the_other_scripts():
    articles = made_up_texts(60)
    lay_out({f"urlsf_subset00-{n}_data.xz": shard_of(articles[10 * n : 10 * n + 10]) for n in range(6)})
    for folder, seed in [("a", 1), ("b", 1), ("c", 2)]:
        run(SCRIPT, "input=in", f"output_dir={folder}", "shuffle=true", f"random_seed={seed}")
    assert prepared("a") == prepared("b") != prepared("c")
    listed = Path("a/metadata.list").read_text().split()
    assert listed != sorted(listed) == sorted(prepared("a"))
    run("prepare_megatron", "input=a", TINY, "output_dir=tokens")
    found = megatron_documents("tokens/corpus_text_document")
    expected = [[*ids_of(article, TINY_FILE), TINY_EOS] for article in articles]
    assert found != expected and sorted(found[:10]) == sorted(expected[:10]) and sorted(found) == sorted(expected)


@pytest.mark.parametrize("packed", [False, True])
def test_a_damaged_shard_is_named(packed):
    shards = SHARDS | {"urlsf_subset00-7_data.xz": shard_of(made_up_texts(20))[:-40]}
    lay_out({"urlsf_subset00.tar": tar_of(shards)} if packed else shards)
    printed = run(SCRIPT, "input=in", "output_dir=out", "on_bad_record=skip", fails=True)
    assert "urlsf_subset00-7_data.xz" in printed and not prepared("out")


def test_member_names_are_never_paths():
    inner = lzma.compress(tar_of({"folder": None, "../../article.txt": b"text"}))
    lay_out({"urlsf_subset00.tar": tar_of({"../../urlsf_subset00-1_data.xz": inner})})
    run(SCRIPT, "input=in", "output_dir=deep/er/out")
    assert list(Path().rglob("*.txt")) == [Path("deep/er/out/openwebtext-prepared-00-1_data.txt")]
