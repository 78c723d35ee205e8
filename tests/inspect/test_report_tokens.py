import base64
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from xml.etree import ElementTree

import pytest

import lmprep_common.api as lm
from support import ROOT, TINY, data_of, documents_in, ids_of, made_up_texts, manifest_of, reference, run, write_jsonl


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.texts = set(), [], []
        self.source = Path(path).read_text("utf-8")
        self.feed(self.source)

    def rows(self, table):
        body = re.search(f'<table id="{table}">.*?</thead>(.*?)</table>', self.source, re.S)[1]
        return [re.findall("<td.*?>(.*?)</td>", row, re.S) for row in body.split("<tr>")[1:]]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.images += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += filter(None, [data.strip()])


@pytest.mark.slow
def test_a_sweep_of_the_filter_example_side_by_side():
    hostile = "<script>alert(document)</script> and some more words"
    write_jsonl("in/<b>$x_$中.jsonl", [hostile, "two words", "1 2 3 4 5 6 7"])
    run("filter_example", "input=in", "min_words=1,3", "ftfy=false", "-m")
    folders = sorted(Path("outputs/filter_example").iterdir())
    drops = [manifest_of(folder)["streams"][0]["counts"]["dropped"] for folder in folders]
    assert drops == [{"too few letters": 1}, {"too few letters": 1, "too few words": 1}]

    run("report_tokens", "input=outputs/filter_example")
    page = Page("report.html")
    assert not {"b", "link"} & page.tags and f"{hostile}<|endoftext|>" in page.texts
    (script,) = re.findall("<script>(.*?)</script>", page.source, re.S)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert (
        f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'\"" in page.source
    )
    assert page.texts[page.texts.index("min_words") :][:3] == ["min_words", "1", "3"] and "text_key" not in page.texts
    assert page.texts[page.texts.index("bytes a token, sampled") + 2] == f"{len(hostile) / len(ids_of(hostile)):.2f}"
    images = [re.fullmatch("data:image/svg\\+xml;base64,(.*)", source)[1] for source in page.images]
    labels = ["".join(ElementTree.fromstring(base64.b64decode(image)).itertext()) for image in images]
    assert len(labels) == 4 and "<b>$x_$中.jsonl" in labels[1] and "too few words" in labels[2]


@pytest.mark.slow
def test_a_sweep_of_mixes_shows_shares_lineage_and_dropped_texts():
    hostile = "<b>short</b>"
    web = write_jsonl("web.jsonl", [*made_up_texts(100, 1), hostile, {"title": "x"}, *made_up_texts(5, 3)])
    code = write_jsonl("code.jsonl", [*made_up_texts(100, 2), "gone"])
    for name in ("web", "code"):
        run("filter_example", f"input={name}.jsonl", "min_words=2", "on_bad_record=skip", f"output_dir={name}")
    code.write_text(code.read_text().replace("gone", "else"))
    os.utime(code, (0, 0))
    keys = ["sources.web.input=web", "sources.web.weight=15", "sources.xml.input=code", "sources.xml.weight=5,10"]
    run("mix_tokens", *keys, "total_tokens=333", "output_dir=mixes/${sources.xml.weight}", "-m")

    run("report_tokens", "input=mixes")
    page, expected = Page("report.html"), []
    for weight, asked in [("5", {"xml": "25.00%", "web": "75.00%"}), ("10", {"xml": "40.00%", "web": "60.00%"})]:
        documents = documents_in(f"mixes/{weight}", "megatron")
        of_code = sum(len(ids) for ids in documents if reference().decode(ids).startswith("Text 2-"))
        share = of_code / sum(map(len, documents))
        expected += [[weight, name, asked[name], f"{got:.2%}"] for name, got in [("xml", share), ("web", 1 - share)]]
    rows = [row[:4] for row in page.rows("shares")]
    assert sorted(rows) == sorted(expected) and [row[0] for row in rows] == ["5", "5", "10", "10"]
    assert len(page.rows("lineage")) == 2 and all("1 too few words" in row[2] for row in page.rows("lineage"))
    assert any("input=web.jsonl min_words=2" in text for text in page.texts)
    assert page.texts[page.texts.index(f"{web.absolute()}, line 101: too few words") + 1] == hostile
    assert "changed" in page.texts[page.texts.index(f"{code.absolute()}, line 101: too few words") + 1]
    assert any(text.startswith(f"{web.absolute()}, line 102: missing key: no 'text'") for text in page.texts)
    assert "b" not in page.tags
    pattern = r"web.jsonl, line (\d+): not drawn"
    unused = [(n, int(match[1])) for n, text in enumerate(page.texts) if (match := re.search(pattern, text))]
    lines = web.read_text("utf-8").splitlines()
    assert unused and all(page.texts[n + 1] == json.loads(lines[line - 1])["text"] for n, line in unused)


def test_a_report_replaces_only_a_report():
    run("prepare_megatron", TINY, "workers=0", "output_dir=w")
    Path("mine.html").write_text("<!doctype html><title>Mine</title>")
    Path("link.html").symlink_to("w/corpus_text_document.bin")
    before = data_of(".")
    for script in ("report_tokens", ROOT / "tests/released/0.2/scripts/report_tokens.py"):
        assert "is not a report" in run(script, "input=w", "output_file=w/corpus_text_document.bin", fails=True)
    for name in ("w/corpus.manifest.json", "mine.html", "link.html", "w/more.bin"):
        with pytest.raises(lm.UserError, match=r"is not a report|ending \.html"):
            lm.report.destination(name)
    assert data_of(".") == before
    Path("w/report.html").write_text("<!doctype html>\n<title>lmprep: earlier</title>")
    run("report_tokens", "input=w", "output_file=w/report.html")
    assert "Token report" in Page("w/report.html").texts
    assert lm.report.destination("w/report.html") == Path("w/report.html")


@pytest.mark.slow
def test_outputs_from_a_url_and_from_disk_and_the_urls_secret():
    write_jsonl("site/far.jsonl", made_up_texts(5, 1))
    write_jsonl("near.jsonl", made_up_texts(5, 2))
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory="site")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/far.jsonl"
            run("prepare_megatron", f"input={url}?token=SECRET", TINY, "workers=0", "output_dir=jobs/far")
            run("prepare_megatron", f"input={url}", TINY, "workers=0", "output_dir=public")
            run("inspect_tokens", "input=public", "action=recipe", "output_dir=of-public")
            Path("nothing").mkdir()
            command = ["sh", "of-public/reproduce.sh", "nothing", "workers=0"]
            subprocess.run(command, check=True, env=os.environ | {"PYTHON": sys.executable})
            assert data_of("rebuilt/output") == data_of("public")
        finally:
            server.shutdown()
    run("prepare_megatron", "input=near.jsonl", TINY, "workers=0", "output_dir=jobs/near")
    run("report_tokens", "input=jobs")
    labels = base64.b64decode(Page("report.html").images[1].partition(",")[2]).decode()
    assert "far.jsonl" in labels and "near.jsonl" in labels

    run("inspect_tokens", "input=jobs/far", "action=recipe", "output_dir=recipe")
    assert url.rpartition("/")[0] in Path("recipe/recipe.json").read_text()
    assert not any(b"SECRET" in content for content in [*data_of("recipe").values(), Path("report.html").read_bytes()])
