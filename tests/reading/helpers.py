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
from lmprep_common.reading.inputs import find_inputs, format_of
from lmprep_common.reading.records import Records
from lmprep_common.reading.segments import count_lines_before, read_segment, segment_count


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def inputs_at(given, input_format="auto", files_filter=None):
    settings = SimpleNamespace(input=given, output_dir="out", download_from=None)
    return find_inputs(settings, lambda name: format_of(name, input_format), files_filter)


def read(given, key="text", input_format="auto", batch_bytes=4096):
    """Every batch goes through a pickle, as when a worker is fed."""
    options = ReadOptions(1 << 24, batch_bytes, skip_bad=True, keys=(key,))
    result = SimpleNamespace(texts=[], fields=[], bad=[], sizes=[])
    for file in inputs_at(given, input_format):
        for segment in range(segment_count(file, batch_bytes)):
            for batch in read_segment(file, segment, options):
                records = Records(pickle.loads(pickled := pickle.dumps(batch)), file.path, options)
                found = records.select(key)
                result.texts += found.texts
                result.fields += found.fields
                result.sizes.append(len(pickled))
                for line, bad in found.bad:
                    before = (
                        count_lines_before(file, segment, options) if batch.lines_before is None else batch.lines_before
                    )
                    result.bad.append(f"{records.place(line, before)}: {bad.reason}: {bad.detail}")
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
