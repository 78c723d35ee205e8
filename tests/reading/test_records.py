"""A batch taken at once gives what its records give one by one."""

import io
import json
import random
import tarfile

import pyarrow
import pytest
from xxhash import xxh3_64_intdigest

from archives import tar_of
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.readers.json_records import JsonlBatch
from lmprep_common.reading.readers.lines import PlainLinesBatch
from lmprep_common.reading.readers.tables import TableBatch
from lmprep_common.reading.readers.tar import tar_members
from lmprep_common.reading.records import ParsedBatch
from support import made_up_texts

OPTIONS = ReadOptions(1 << 20, 1 << 20, skip_bad=True)
# Each with the text that it holds, or None if it holds no document.
ODD_LINES = {
    b"": None,
    b'{"text": "a"}{"text": "b"}': None,
    b'{"text": "a"} {"text": "b"}\n': None,
    b'{"text": "a"} {"text": "b"}\n{"text":\n"c"}': None,
    b'{"text": "a", "other": "\xff"}': None,
    b'{"text": "\xed\xa0\x80"}': None,
    b'{"text": null}': None,
    b'{"text": "a",\r"id": 1}': None,
    b"{}": None,
    b'{"text": "a", "text": "b"}': "b",
    b'{"text": "a", "score": NaN}': "a",
    b'{"te\\u0078t": "\\ud800"}': "\ufffd",
    b'{"text": ["a", "b"]}': "a\n\nb",
    b'"bare"': "bare",
    b'\xef\xbb\xbf{"text": ""}': "",
}


@pytest.mark.parametrize("others", [{}, {"meta": {"n": "é"}}])
def test_one_odd_line_among_many(others):
    generator, texts = random.Random(0), made_up_texts(60)
    lines = [json.dumps({"text": text} | others, ensure_ascii=False).encode() for text in texts]
    for odd, text in [*ODD_LINES.items(), (lines[0], texts[0])]:
        for at in (0, generator.randrange(60), 60):
            data = b"\n".join([*lines[:at], odd, *lines[at:]]) + generator.choice([b"", b"\n"])
            records = ParsedBatch(JsonlBatch(data=data), OPTIONS)
            found, taken = records.select("text"), len((odd + b"\n").splitlines())
            numbers = [*range(1, at + 1), *[at + 1] * (text is not None), *range(at + 1 + taken, 61 + taken)]
            expected = [*texts[:at], *[text] * (text is not None), *texts[at:]]
            assert (found.texts, list(found.lines)) == (expected, numbers), odd
            assert list(found.hashes) == [xxh3_64_intdigest(text.encode()) for text in expected]
            assert found.as_read.text_bytes == len("".join(expected).encode())
            assert records.line_count == len(data.splitlines())
            assert len(found.fields) == len(expected) and found.fields[-1 if at < 60 else 0].keys() == {"text", *others}


@pytest.mark.parametrize("last", [b"", b"\xff"])
@pytest.mark.parametrize("strip", [False, True])
def test_lines_hash_alike_stripped_or_not(strip, last):
    options = ReadOptions(1 << 20, 1 << 20, strip_lines=strip)
    found = ParsedBatch(PlainLinesBatch(data=" é\u00a0\r\n\nb\x0bc\n".encode() + last), options).select("text")
    assert found.texts == (["é", "", "b\x0bc"] if strip else [" é\u00a0\n", "\n", "b\x0bc\n"])
    assert list(found.hashes) == [xxh3_64_intdigest(text.encode()) for text in ("é", "", "b\x0bc")]
    assert (found.as_read.text_bytes, len(found.as_read.bad)) == (11, len(last))


def test_whole_records_are_the_same_text_from_json_and_arrow():
    rows = [
        {"messages": [{"role": "user", "content": "é"}], "id": 1},
        {"messages": [{"role": "tool", "name": "f"}], "tools": ["f"]},
        {"id": 3},
    ]
    options = ReadOptions(1 << 20, 1 << 20, record_keys=("messages", "tools"))
    table = pyarrow.RecordBatch.from_struct_array(pyarrow.array(rows))
    for batch in JsonlBatch(data="\n".join(map(json.dumps, rows)).encode()), TableBatch(rows=table):
        records = ParsedBatch(batch, options)
        found = records.select("text")
        assert found.texts == [
            '{"messages":[{"role":"user","content":"é"}]}',
            '{"messages":[{"role":"tool","name":"f"}],"tools":["f"]}',
            "{}",
        ]
        assert found.hashes[2] == 0 and not found.as_read.bad
        assert [(line, value.get("id")) for line, value in records.contents.records] == [(1, 1), (2, None), (3, 3)]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
def test_a_tars_members_are_those_that_were_put_in(format):
    generator = random.Random(format)
    for _ in range(30):
        names = generator.choices(["a", "é" * 40, "n" * 97, "long/" * 25], [9, 1, 1, 1], k=8)
        sizes = generator.choices([None, 0, 1, 511, 512, 513, 5 << 20], [9] * 6 + [1], k=8)
        members = {f"{name}{n}": None if sizes[n] is None else b"%d" % n * sizes[n] for n, name in enumerate(names)}
        found = [(name, file.read()) for name, file in tar_members(io.BytesIO(tar_of(members, format=format)))]
        assert found == [(name, data) for name, data in members.items() if data is not None]
