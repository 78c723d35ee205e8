"""What a script asks the runner to do, and the doing of it for one batch."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.corpus import Corpus, Written
from lmprep_common.reading.batches import Batch, ReadOptions
from lmprep_common.reading.inputs import InputFile
from lmprep_common.reading.records import Fields, Found, Records
from lmprep_common.reading.segments import count_lines_before
from lmprep_common.settings import JobSettings
from lmprep_common.text.cleaning import Cleaner
from lmprep_common.text.tokenizer import Markers, Tokenizer

BATCH_ROW = np.dtype([("length", "<u4"), ("line", "<u4"), ("hash", "<u8"), ("sequences", "<u4")])
SEQUENCE_LENGTH = np.dtype("<i4")


class Drop(NamedTuple):
    """Return this instead of a text to leave the document out. The manifest counts drops by reason."""

    reason: str


@dataclass(kw_only=True)
class JobCorpus(Corpus):
    """The encoded documents of one key, in input order."""

    key: str
    # The corpus of some inputs, by their numbers, in the order given.
    of_inputs: Callable[[Sequence[int]], "JobCorpus"]
    # The same for each member of an archive that is a file of documents itself, with its name.
    by_member: Callable[[], Iterator[tuple[str, "JobCorpus"]]]


@dataclass(kw_only=True)
class Job:
    """Every document goes through `clean`, `process` and `encode`, in a worker. Then `write` lays out the files."""

    inputs: list[InputFile]
    reading: ReadOptions
    clean: Cleaner
    process: Callable[[str, Fields], str | Drop]
    encode: Callable[[str], Sequence[np.ndarray]]  # a document's sequences; with none, it is dropped
    write: Callable[[JobCorpus], Written]  # called for each of `reading.keys`
    dtype: np.dtype
    tokenizer: Tokenizer | None
    file_patterns: list[str]  # globs for the names that `write` gives
    prefix: str = ""
    # The rest only describes `encode`, for the manifest and for `verify`.
    markers: Markers = field(default_factory=Markers)
    recipe: dict[str, Any] = field(default_factory=dict)
    libraries: Sequence[str] = ()  # others whose version can change the output


def read_options(settings: JobSettings, *keys: str, join_lists: bool = True, strip_lines: bool = False) -> ReadOptions:
    skip_bad = settings.on_bad_record == "skip"
    return ReadOptions(settings.max_record_bytes, settings.batch_bytes, skip_bad, keys, join_lists, strip_lines)


@dataclass
class BatchResult:
    arrays: list[np.ndarray]  # for each key: tokens, rows, sequence lengths
    notes: dict[str, Any]
    line_count: int
    totals: Counter[str]  # for the progress display


def process_batch(job: Job, file: InputFile, segment: int, batch: Batch) -> BatchResult:
    records = Records(batch, file.path, job.reading)

    def place(line: int) -> str:
        before = batch.lines_before
        return records.place(line, count_lines_before(file, segment, job.reading) if before is None else before)

    arrays, streams, bad = [], [], {}
    totals = Counter(stored_bytes=batch.stored_bytes)
    for key in job.reading.keys:
        found = Found()
        key_arrays, counts, dropped = _encode_documents(job, records.documents(key, found), found, place)
        for line, record in found.bad:
            if not job.reading.skip_bad:
                raise UserError(
                    f"{place(line)}: {record.reason}: {record.detail}. on_bad_record=skip leaves such records out."
                )
            bad[line, record] = [line, record.reason, record.detail, records.member(line)]
        arrays += key_arrays
        streams.append({"counts": counts, "dropped": dropped, "digest": found.digest()})
        totals.update({name: counts[name] for name in ("read", "text_bytes", "tokens")})
    notes = {
        "member": batch.member,
        "lines_before": batch.lines_before,
        "streams": streams,
        "bad": sorted(bad.values()),
    }
    return BatchResult(arrays, notes, records.line_count, totals)


def _encode_documents(
    job: Job, documents: Iterator[tuple[str, Fields]], found: Found, place: Callable[[int], str]
) -> tuple[list[np.ndarray], dict[str, int], Counter[str]]:
    dropped: Counter[str] = Counter()
    matches_before = job.tokenizer.special_matches if job.tokenizer else 0
    sequences: list[np.ndarray] = []
    kept, ends = [], []
    edited = 0
    clean, process, encode = job.clean.fix, job.process, job.encode
    for number, (text, fields) in enumerate(documents):
        try:
            text = clean(text)
            result = process(text, fields)
            if isinstance(result, str):
                edited += result != text
                if encoded := encode(result):
                    sequences += encoded
                    kept.append(number)
                    ends.append(len(sequences))
                else:
                    dropped["no tokens"] += 1
            elif isinstance(result, Drop):
                dropped[str(result.reason)] += 1
            else:
                raise UserError(f"The script's function returned {result!r:.40}, not a text or Drop('a reason').")
        except Exception as error:
            error.add_note(f"The document is at {place(found.lines[number])}.")
            raise
    dropped.update(record.reason for _, record in found.bad)

    lengths = np.fromiter(map(len, sequences), SEQUENCE_LENGTH, len(sequences))
    rows = np.empty(len(kept), BATCH_ROW)
    rows["sequences"] = np.diff(ends, prepend=0)
    rows["length"] = np.diff(np.cumsum(lengths, dtype=np.int64)[np.array(ends, np.int64) - 1], prepend=0)
    rows["line"] = np.array(found.lines, np.uint32)[kept]
    rows["hash"] = np.array(found.hashes, np.uint64)[kept]
    tokens = _narrow(np.concatenate(sequences) if sequences else np.empty(0, job.dtype), job.dtype)
    counts = {
        "read": len(found.lines) + len(found.bad),
        "written": len(kept),
        "tokens": len(tokens),
        "sequences": len(sequences),
        "text_bytes": found.text_bytes,
        "bad_records": len(found.bad),
        "edited_by_script": edited,
        "surrogates_replaced": found.surrogates_replaced,
    }
    if job.tokenizer:
        unknown = job.tokenizer.unk_id
        counts["special_tokens_in_text"] = job.tokenizer.special_matches - matches_before
        counts["unknown_tokens"] = 0 if unknown is None else int(np.count_nonzero(tokens == unknown))
    return [tokens, rows, lengths], counts, dropped


def _narrow(ids: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if len(ids) and (ids.max() > np.iinfo(dtype).max or (ids.dtype.kind != "u" and ids.min() < 0)):
        raise UserError(f"The script gave ids from {ids.min()} to {ids.max()}, which {dtype} cannot hold.")
    return ids.astype(dtype, copy=False)
