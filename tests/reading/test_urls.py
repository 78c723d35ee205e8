"""A URL's secrets may hold any character, and still reach the server and nothing else."""

import base64
import json
import random
import string
from pathlib import Path
from urllib.parse import unquote

import pytest
from reading.helpers import QUICK, write

from lmprep_common.urls import split_at_commas, text_without_secrets, without_secrets, word_without_secrets
from support import manifest_of, run

MARK = "zq7x"  # stands between all the odd characters of a secret, so that any part of it is noticed
ODD = string.punctuation + " é中"


def secret(generator, characters=ODD):
    return MARK + "".join(generator.choice(characters) + MARK for _ in range(generator.randint(1, 6)))


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("input=https://a:b@h/x?k=1,2&s=3", "input=https://h/x"),
        ("input=[https://h/x,https://a:b,c@h/y?k=v,z.jsonl]", "input=[https://h/x,https://h/y,z.jsonl]"),
        ("input=[https://h/x?ids[]=1&t=2],[z.jsonl]", "input=[https://h/x],[z.jsonl]"),
        ("""input=["https://h/x?a,b",'https://h/y?c',gone]""", """input=["https://h/x",'https://h/y',gone]"""),
        ("input=https://h/x?a=1,https://h/y?a=2", "input=https://h/x,https://h/y"),
        ("--input=http://bob:it's@h/p.jsonl?name*=UTF-8''p&Signature=1", "--input=http://h/p.jsonl"),
        ("'https://a:b@c@h/x?token'", "'https://h/x'"),
        ("https://h/x#token=1", "https://h/x"),
        ("https://a:b@example.org/x?mail=c@d", "https://example.org/x"),
        ("s3://id:a/b@bucket/x", "s3://bucket/x"),
        ("simplecache::https://a:b c@h/x", "simplecache::https://h/x"),
        ("input=[http://127.0.0.1:80/a@b,s3://b/part-?/l=en/*,hf://datasets/a/b@v1/c,https://h/@a/b,gone]", None),
    ],
)
def test_words(given, shown):
    write({"z.jsonl": b""})
    assert word_without_secrets(given) == (shown or given)


def test_prose():
    assert text_without_secrets("http://a:b@h/x?k=1 failed. Why?") == "http://h/x failed. Why?"
    assert without_secrets("See https://h/x. Why? a@b") == "See https://h/x. Why? a@b"


def test_no_part_of_any_secret_is_left():
    generator = random.Random(0)
    for _ in range(1500):
        login = generator.choice(["", f"bob:{secret(generator)}@"])
        query = generator.choice(["", f"?{secret(generator)}", f"?a=1&b={secret(generator)}"])
        url = f"https://{login}{generator.choice(['example.org', 'h:80', '[::1]:80'])}/a.jsonl{query}"
        assert MARK not in without_secrets(url), url
        for word in url, f"input={url}", f"input=[{url},{url}]", f"input={url},{url}", f"input=[{json.dumps(url)},a]":
            assert MARK not in word_without_secrets(word), word
        assert split_at_commas(f"{url},{url}") == [url, url]


def everything_written():
    return b"".join(bytes(path) + path.read_bytes() for path in Path().rglob("*") if path.is_file())


@pytest.mark.parametrize("seed", range(3))
def test_a_job_keeps_no_secret(seed, web):
    write({"served/a.jsonl": b'"one"\n', "served/b.jsonl": b'"two"\n{\n'})
    generator = random.Random(seed)
    # Left out: what means something else in that part of a URL, so that the server would get another secret.
    password = secret(generator, [each for each in ODD if each not in "/?#%"] + ["'"] * 9)
    query = "name*=UTF-8''p&ids[]=1&sig=" + secret(generator, [each for each in ODD if each not in "#%"])
    expected = "Basic " + base64.b64encode(f"bob:{password}".encode()).decode(), query
    web.refuses = lambda request: (
        (request.headers["Authorization"], unquote(request.path).partition("?")[2]) != expected
    )
    a, b = (web.url.replace("//", f"//bob:{password}@") + f"/{name}.jsonl?{query}" for name in "ab")
    if seed % 3 == 0:
        printed = run("prepare_megatron", f"input={b}", *QUICK, fails=True)
        assert "b.jsonl, line 2" in printed
    elif seed % 3 == 1:
        printed = run("prepare_megatron", f"input=[{a},{b}]", "on_bad_record=skip", "output_dir=out", *QUICK)
        assert manifest_of("out")["streams"][0]["counts"]["written"] == 2
    else:
        printed = run("prepare_megatron", f"input={a},{b}", "on_bad_record=skip", "-m", *QUICK)
        assert len(list(Path("outputs").rglob("*.idx"))) == 2
    assert MARK not in printed and MARK.encode() not in everything_written()
