"""Tells whether a finished output holds markup that its release took for text, which its manifest does not show."""

from collections.abc import Sequence
from contextlib import closing

from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.detect import JsonAsTextError
from lmprep_common.reading.fields import value_at
from lmprep_common.reading.files import TABLE_FORMATS, InputFile
from lmprep_common.reading.readers.arrow_values import python_values
from lmprep_common.reading.readers.registry import PLAIN_TEXT_FORMATS
from lmprep_common.reading.readers.tables import TableBatch
from lmprep_common.reading.segments import read_segment


def problem_with(inputs: Sequence[InputFile], options: ReadOptions) -> str | None:
    """Names an input whose texts come from a JSON column, or from JSON in a file named as text, if there is one."""
    small_batches = ReadOptions(options.max_record_bytes, 1 << 12, skip_bad=True, keys=options.keys)
    for file in inputs:
        markup = _markup_in(file, small_batches)
        if markup:
            return f"which tokenized the JSON markup of {markup}"
    return None


def _markup_in(file: InputFile, options: ReadOptions) -> str | None:
    """Reads only the first batch."""
    is_named_as_text = file.is_format_guessed and file.format in PLAIN_TEXT_FORMATS
    if not is_named_as_text and file.format not in TABLE_FORMATS:
        return None
    try:
        with closing(read_segment(file, 0, options)) as batches:
            batch = next(batches)
    except JsonAsTextError:
        return f"{file.path}. input_format={file.format} keeps that, and input_format=jsonl reads its records."
    if isinstance(batch, TableBatch):
        for key in options.keys:
            if _is_from_json_column(batch, key):
                return f"the column {key!r} in {file.path}, with its quotes and escapes."
    return None


def _is_from_json_column(batch: TableBatch, key: str) -> bool:
    names = batch.column_names()
    name = key if key in names else key.partition(".")[0]
    if names.count(name) != 1:
        return False
    array = batch.array(name)
    if "arrow.json" not in str(array.type):
        return False
    for spelled, parsed in zip(array.to_pylist(), python_values(array), strict=True):
        if value_at({name: spelled}, key) != value_at({name: parsed}, key):
            return True
    return False
