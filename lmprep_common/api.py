"""All that a script needs: `import lmprep_common.api as lm`. docs/api.md describes these names.

The output formats, `run`, and the names for finished tokens and for chat are imported when a script first uses them, so
that a script loads only the code that it needs.
"""

import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lmprep_common import UserError, _collection_paused

with _collection_paused():
    from lmprep_common.command import original_flags
    from lmprep_common.command.entry import main, tool
    from lmprep_common.command.original_flags import OriginalFlags
    from lmprep_common.formats.chunking import Chunking
    from lmprep_common.formats.file_layout import FileLayout as _FileLayout
    from lmprep_common.formats.format import Format
    from lmprep_common.keys import (
        at_least,
        location,
        main_value,
        marker_key,
        one_of,
        plain_value,
        run_key,
        tracked_file,
    )
    from lmprep_common.reading.docs import Docs, Drop
    from lmprep_common.reading.fields import Fields
    from lmprep_common.run.job import Job
    from lmprep_common.settings import (
        CleaningSettings,
        ExportSettings,
        JobSettings,
        OutputSettings,
        RecordSettings,
        RunSettings,
        TokenizerSettings,
        TokenizingSettings,
        TokenSettings,
        ToolSettings,
        preset,
        sample,
    )
    from lmprep_common.steps.builtin import clean, each
    from lmprep_common.steps.decontamination import decontaminate
    from lmprep_common.steps.encoding import encode, encode_with
    from lmprep_common.steps.source import Reading, is_one_file, read
    from lmprep_common.steps.step import Step
    from lmprep_common.steps.where import WhereSettings, where
    from lmprep_common.storage.disk_array import OutputFile
    from lmprep_common.text.loading import load_tokenizer
    from lmprep_common.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # for editors and type checkers, which do not run `__getattr__`
    from lmprep_common.chat.conversation import Conversation, Message
    from lmprep_common.chat.records import chat_keys
    from lmprep_common.chat.step import chat
    from lmprep_common.command.from_python import run
    from lmprep_common.documents.format import Documents
    from lmprep_common.export.inputs import finished
    from lmprep_common.export.job import Target as _Target
    from lmprep_common.export.job import format_of
    from lmprep_common.export.mix import Mix, MixSource
    from lmprep_common.export.near_duplicates.step import near_dedup
    from lmprep_common.export.rows import Rows
    from lmprep_common.export.selection import budget, dedup, hold_out, shuffle
    from lmprep_common.formats.flat import LlmC, NanoGpt
    from lmprep_common.formats.hdf5 import Hdf5
    from lmprep_common.formats.megatron import Megatron
    from lmprep_common.formats.npy import Npy
    from lmprep_common.formats.olmo import Olmo
    from lmprep_common.formats.parquet import Parquet
    from lmprep_common.formats.text import Text
    from lmprep_common.inspect import actions as inspecting
    from lmprep_common.inspect import report
    from lmprep_common.tokens.finding import find_token_set as open
    from lmprep_common.tokens.token_set import TokenSet as Tokens

# Where each is found: "module:name", or "module:" for a module itself.
_NAMES_ON_USE = {
    "Conversation": "chat.conversation:Conversation",
    "Message": "chat.conversation:Message",
    "chat_keys": "chat.records:chat_keys",
    "chat": "chat.step:chat",
    "run": "command.from_python:run",
    "Documents": "documents.format:Documents",
    "finished": "export.inputs:finished",
    "format_of": "export.job:format_of",
    "Mix": "export.mix:Mix",
    "MixSource": "export.mix:MixSource",
    "near_dedup": "export.near_duplicates.step:near_dedup",
    "Rows": "export.rows:Rows",
    "budget": "export.selection:budget",
    "dedup": "export.selection:dedup",
    "hold_out": "export.selection:hold_out",
    "shuffle": "export.selection:shuffle",
    "LlmC": "formats.flat:LlmC",
    "NanoGpt": "formats.flat:NanoGpt",
    "Hdf5": "formats.hdf5:Hdf5",
    "Megatron": "formats.megatron:Megatron",
    "Npy": "formats.npy:Npy",
    "Olmo": "formats.olmo:Olmo",
    "Parquet": "formats.parquet:Parquet",
    "Text": "formats.text:Text",
    "inspecting": "inspect.actions:",
    "report": "inspect.report:",
    "open": "tokens.finding:find_token_set",
    "Tokens": "tokens.token_set:TokenSet",
}


def job(source: Any, steps: Sequence[Any], format: "Format | _Target | Documents") -> Job:
    """Joins a source, its steps and an output format into a job.

    After `read`, the steps take `Docs`, and one of them encodes. After `finished`, they take `Rows`.
    """
    if isinstance(format, _FileLayout) and not isinstance(format, Format):
        from lmprep_common.documents.job import FilterJob

        return FilterJob(source, steps, format)
    if not isinstance(source, Reading):
        from lmprep_common.export.job import ExportJob

        return ExportJob(source, steps, format)
    from lmprep_common.run.text_job import TextJob

    if isinstance(format, Format):
        return TextJob(source, steps, format)
    if format.packing:
        raise UserError("pack works on finished tokens. Run this job without it, and then export_tokens.py.")
    return TextJob(source, steps, format.format)


def tokenizer(settings: TokenizingSettings, need_pad: bool = False) -> Tokenizer:
    """Loads the tokenizer that the keys name. With `need_pad`, one without a pad id gains one, after its largest."""
    if not isinstance(settings, TokenSettings):  # Its texts are made by a template, which spells its own markers.
        return load_tokenizer(settings.tokenizer, "match", settings.engine, need_pad)
    return load_tokenizer(
        settings.tokenizer, settings.special_tokens, settings.engine, need_pad, add_bos_token=settings.add_bos_token
    )


def _import_on_use(name: str) -> Any:
    if name not in _NAMES_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = pkgutil.resolve_name(f"lmprep_common.{_NAMES_ON_USE[name]}")
    globals()[name] = value  # A script may use it for every document.
    return value


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = _import_on_use
