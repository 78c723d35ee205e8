import base64
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

from support import ids_of, manifest_of, run, write_jsonl


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.texts = set(), [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.images += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += filter(None, [data.strip()])


def test_a_sweep_of_the_filter_example_side_by_side():
    hostile = "<script>alert(document)</script> and some more words"
    write_jsonl("in/<b>$x_$中.jsonl", [hostile, "two words", "1 2 3 4 5 6 7"])
    run("filter_example", "input=in", "min_words=1,3", "ftfy=false", "-m")
    folders = sorted(Path("outputs/filter_example").iterdir())
    drops = [manifest_of(folder)["streams"][0]["counts"]["dropped"] for folder in folders]
    assert drops == [{"too few letters": 1}, {"too few letters": 1, "too few words": 1}]

    run("report_tokens", "input=outputs/filter_example")
    page = Page("report.html")
    assert not {"script", "b", "link"} & page.tags and f"{hostile}<|endoftext|>" in page.texts
    assert page.texts[page.texts.index("min_words") :][:3] == ["min_words", "1", "3"] and "text_key" not in page.texts
    assert page.texts[page.texts.index("bytes a token, sampled") + 2] == f"{len(hostile) / len(ids_of(hostile)):.2f}"
    images = [re.fullmatch("data:image/svg\\+xml;base64,(.*)", source)[1] for source in page.images]
    labels = ["".join(ElementTree.fromstring(base64.b64decode(image)).itertext()) for image in images]
    assert len(labels) == 4 and "<b>$x_$中.jsonl" in labels[1] and "too few words" in labels[2]
