"""JSON, with a record on each line or as whole values that may run over many lines."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from lmprep_common import UserError
from lmprep_common.reading.batches import AllTexts, BadRecord, BatchRecords, ReadOptions, decode
from lmprep_common.reading.readers.fast_json import json_texts, json_values
from lmprep_common.reading.readers.lines import LineBatch
from lmprep_common.reading.readers.whole import WholeBatch

_NOT_SPACE = re.compile(r"[^ \t\r\n]")


class JsonlBatch(LineBatch):
    """Each line that is not blank is a record."""

    def all_texts(self, key: str, options: ReadOptions, as_utf8: bool) -> AllTexts | None:
        if self.is_cut_short:
            return None
        texts = json_texts(self.data, key, as_utf8)
        if texts is None:
            return None
        return AllTexts(texts=texts, hashed=texts)

    def all_values(self, names: tuple[str, ...]) -> list[list[Any]] | None:
        return json_values(self.data, names)

    def _records(self, lines: list[bytes], options: ReadOptions) -> Iterator[tuple[int, Any]]:
        longest = options.max_record_bytes + 1  # with its line end
        for number, line in enumerate(lines, 1):
            if len(line) > longest:
                yield number, options.too_large
                continue
            try:
                yield number, orjson.loads(line)
            except orjson.JSONDecodeError:
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield number, _parse_leniently(line.rstrip(b"\n"))


class JsonValuesBatch(WholeBatch):
    """All of a file that is one array, whose elements are the records, or one or more indented objects."""

    unit = "element"

    def parse(self, options: ReadOptions) -> BatchRecords:
        if len(self.data) > options.max_record_bytes:
            raise self._unreadable(options.too_large, "Put one record on each line, as `jq -c` does.")
        values = _parse_leniently(self.data, _values_in_a_row)
        if isinstance(values, BadRecord):
            raise self._unreadable(values, "Mend it or leave it out.")
        if len(values) == 1 and isinstance(values[0], list):
            return BatchRecords.one_a_line(values[0])
        return BatchRecords.one_a_line(values)

    def _unreadable(self, cause: BadRecord, way_out: str) -> UserError:
        return UserError(
            f"{self.file.path} starts as one JSON array or an indented object, which cannot be read: {cause.reason} "
            f"({cause.detail}). {way_out}"
        )


def _values_in_a_row(text: str) -> list[Any]:
    """The JSON values that follow each other in `text`, as `jq .` prints them."""
    decoder = json.JSONDecoder()
    values = []
    end = 0
    while start := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        values.append(value)
    return values


def _parse_leniently(data: bytes, loads: Callable[[str], Any] = json.loads) -> Any:
    """Also takes what orjson refuses and Python writes, NaN and lone surrogates, and the BOMs of joined files."""
    text = decode(data.removeprefix(codecs.BOM_UTF8))
    if isinstance(text, BadRecord):
        return text
    try:
        return loads(text)
    except json.JSONDecodeError as error:
        where = f"column {error.colno}"
        if error.lineno > 1:
            where = f"line {error.lineno}, {where}"
        cause = _likely_cause(error)
        hint = ""
        if not cause and not text.lstrip().startswith(("{", "[")):
            hint = "; for plain text set input_format=lines"
        return BadRecord("broken JSON", f"{error.msg.removesuffix(' at')} at {where}{cause}", hint)
    except (RecursionError, ValueError) as error:
        return BadRecord("broken JSON", str(error))


def _likely_cause(error: json.JSONDecodeError) -> str:
    """Words to add to the parser's, which rarely name what a person did."""
    before = error.doc[: error.pos].rstrip()
    after = error.doc[error.pos :]
    if after.startswith("```"):
        return "; remove the lines of Markdown's code fence"
    if after.startswith(("//", "/*", "#")):
        return "; JSON has no comments"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "; JSON allows no comma before a closing bracket"
    return ""
