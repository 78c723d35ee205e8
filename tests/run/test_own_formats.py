"""What a job says of the mistakes that the writer of a new format is likely to make."""

from pathlib import Path

import pytest

from support import TINY, run

SCRIPT = """
from dataclasses import dataclass

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.TokenSettings):
    pass


class Indexed(lm.NanoGpt):
    def write(self, corpus):
        written = super().write(corpus)
        written.{place}.append(lm.OutputFile("{name}", [b"an index"]))
        return written


def build_job(settings):
    tokenizer = lm.tokenizer(settings)
    return lm.job(lm.read(settings), [lm.encode(tokenizer, after=[tokenizer.eos_id])], Indexed())


lm.main(Settings, build_job)
"""


@pytest.mark.parametrize(
    ("place", "name", "expected", "fails"),
    [
        ("files", "train.index", "train.index holds no tokens, so it belongs in side_files", True),
        ("side_files", "train.bin", "format=nanogpt gives two files the name train.bin", True),
        ("side_files", "train.index", "  also       train.index\n", False),
    ],
)
def test_an_index_beside_the_tokens(place, name, expected, fails):
    script = Path("mine.py").absolute()
    script.write_text(SCRIPT.format(place=place, name=name))
    assert expected in run(script, TINY, "output_dir=out", "workers=0", fails=fails)
    assert Path("out/train.bin").exists() != fails
