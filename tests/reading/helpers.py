"""Reading in this process, for the many cases that need no script; and files as their libraries write them."""

import csv
import io
import pickle
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
from warcio.warcwriter import WARCWriter

from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.detect import format_of
from lmprep_common.reading.inputs import find_inputs
from lmprep_common.reading.records import ParsedBatch
from lmprep_common.reading.segments import read_segment, segment_count
from support import TINY, TINY_EOS, TINY_FILE, ids_of

QUICK = TINY, "workers=0"


def encoded(texts):
    """The ids of a job with `QUICK`."""
    return [token for text in texts for token in [*ids_of(text, TINY_FILE), TINY_EOS]]


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def inputs_at(given, input_format="auto", files_filter=None, **options):
    def format_for(name):
        return format_of(name, input_format)

    is_given = input_format != "auto"
    return find_inputs(given, format_for, files_filter, output_dir="out", is_format_given=is_given, **options)


def batches_of(given, key="text", input_format="auto", batch_bytes=4096, **options):
    """Every batch goes through a pickle, as when a worker is fed. Files may overlap, so that one folder holds many."""
    options = ReadOptions(1 << 24, batch_bytes, skip_bad=True, keys=(key,), **options)
    for file in inputs_at(given, input_format, may_overlap=True):
        for segment in range(segment_count(file, batch_bytes)):
            for batch in read_segment(file, segment, options):
                yield ParsedBatch(pickle.loads(pickle.dumps(batch)), options)


def read(given, key="text", input_format="auto", batch_bytes=4096, **options):
    result = SimpleNamespace(texts=[], fields=[], bad=[], sizes=[])
    for parsed in batches_of(given, key, input_format, batch_bytes, **options):
        result.sizes.append(len(pickle.dumps(parsed.batch)))
        docs = parsed.select(key)
        result.texts += docs.texts
        result.fields += docs.fields
        result.bad += [f"{parsed.place(bad.line)}: {bad.reason}: {bad.detail}" for bad in docs.as_read.bad]
    return result


def parquet_of(columns, **options):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer, **options)
    return buffer.getvalue()


def arrow_of(columns, new=pyarrow.ipc.new_stream, **options):
    buffer, table = io.BytesIO(), pyarrow.table(columns)
    with new(buffer, table.schema, options=pyarrow.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 300)
    return buffer.getvalue()


def csv_of(texts, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows([("id", "text"), *enumerate(texts)])
    return buffer.getvalue().encode()


def wet_of(texts, gzip=True, record_type="conversion"):
    buffer = io.BytesIO()
    writer = WARCWriter(buffer, gzip=gzip)
    writer.write_record(writer.create_warcinfo_record("a.wet", {"software": "a test"}))
    for number, data in enumerate(map(str.encode, texts)):
        url = f"http://example.org/{number}"
        writer.write_record(writer.create_warc_record(url, record_type, io.BytesIO(data), len(data)))
    return buffer.getvalue()
