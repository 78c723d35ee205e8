"""All that a script needs: `import lmprep_common.api as lm`. docs/copying.md describes these names."""

from collections.abc import Sequence
from typing import Any

from lmprep_common import UserError
from lmprep_common.chat.records import chat_keys
from lmprep_common.chat.step import chat
from lmprep_common.command import original_flags
from lmprep_common.command.arguments import OriginalFlags
from lmprep_common.command.entry import main, run, tool
from lmprep_common.export.job import ExportJob, finished, format_of
from lmprep_common.export.mix import Mix, MixSource
from lmprep_common.export.selection import Rows, budget, dedup, hold_out, shuffle
from lmprep_common.formats.flat import LlmC, NanoGpt
from lmprep_common.formats.format import Format
from lmprep_common.formats.hdf5 import Hdf5
from lmprep_common.formats.megatron import Chunking, Megatron
from lmprep_common.formats.npy import Npy
from lmprep_common.formats.olmo import Olmo
from lmprep_common.formats.parquet import Parquet
from lmprep_common.formats.text import Text
from lmprep_common.inspect import actions as inspecting
from lmprep_common.inspect import report
from lmprep_common.reading.docs import Docs, Drop
from lmprep_common.reading.records import Fields
from lmprep_common.run.job import Job
from lmprep_common.run.text_job import TextJob
from lmprep_common.settings import (
    ExportSettings,
    JobSettings,
    OutputSettings,
    RunSettings,
    TokenizerSettings,
    TokenSettings,
    ToolSettings,
    at_least,
    one_of,
    preset,
    sample,
    tracked_file,
)
from lmprep_common.steps.builtin import Step, clean, each, encode, encode_with
from lmprep_common.steps.decontamination import decontaminate
from lmprep_common.steps.pipeline import Reading, is_one_file, read
from lmprep_common.storage.disk_array import OutputFile
from lmprep_common.text.tokenizer import Tokenizer, load_tokenizer
from lmprep_common.tokens.documents import Documents
from lmprep_common.tokens.opened import Tokens, open


def job(source: Reading | list[Documents], steps: Sequence[Any], format: Format) -> Job:
    """From `read`, the steps take `Docs`, and one of them encodes. From `finished`, they take `Rows`."""
    return TextJob(source, steps, format) if isinstance(source, Reading) else ExportJob(source, steps, format)


def tokenizer(settings: TokenSettings, need_pad: bool = False) -> Tokenizer:
    """With `need_pad`, a tokenizer that has no pad id gains one, after its largest id."""
    return load_tokenizer(settings.tokenizer, settings.special_tokens, settings.engine, need_pad)
