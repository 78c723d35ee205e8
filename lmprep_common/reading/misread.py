"""Tells whether a finished output holds markup that its release took for text, which its manifest does not show."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.detect import JsonAsTextError
from lmprep_common.reading.fields import value_at
from lmprep_common.reading.files import TABLE_FORMATS, InputFile
from lmprep_common.reading.readers.arrow_values import python_values
from lmprep_common.reading.readers.registry import PLAIN_TEXT_FORMATS
from lmprep_common.reading.readers.tables import TableBatch
from lmprep_common.reading.segments import read_segment
from lmprep_common.storage.manifest import Manifest

_RELEASES_THAT_MISREAD = ("0.1.", "0.2.")


def require_read_as_today(manifest: Manifest, folder: Path, inputs: Sequence[InputFile], options: ReadOptions) -> None:
    """Refuses an older output whose texts came from a JSON column, or from JSON in a file named as text.

    It reads the first batch of each such input, and nothing for an output of today's.
    """
    if not manifest.lmprep_version.startswith(_RELEASES_THAT_MISREAD) or options.record_keys:
        return
    names = {os.path.basename(file.name) for file in manifest.inputs}
    small_batches = ReadOptions(options.max_record_bytes, 1 << 12, skip_bad=True, keys=options.keys)
    for file in inputs:
        if os.path.basename(file.path) not in names:
            continue
        problem = _problem_with(file, small_batches)
        if problem:
            raise UserError(
                f"{folder} was made by lmprep {manifest.lmprep_version}, which tokenized the JSON markup of {problem} "
                "The output still opens and exports. To make it anew, give another output_dir, or overwrite=true."
            )


def _problem_with(file: InputFile, options: ReadOptions) -> str | None:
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
