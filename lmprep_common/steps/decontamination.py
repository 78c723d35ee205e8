"""The step that drops documents which hold an evaluation item, and the reading of those items."""

import copy
import functools
import hashlib
import json
import logging
import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lmprep_common import UserError
from lmprep_common.messages import counted, some_of
from lmprep_common.reading.batches import BadRecord, ReadOptions
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.inputs import InputFile, find_inputs, format_of
from lmprep_common.reading.records import Records, column
from lmprep_common.reading.segments import read_segment, segment_count
from lmprep_common.settings import JobSettings
from lmprep_common.steps.builtin import NO_STEP, Step
from lmprep_common.storage.manifest import Decontamination
from lmprep_common.text.cleaner import Cleaner

log = logging.getLogger(__name__)


def decontaminate(settings: JobSettings, *, texts_are_json: bool = False) -> Step:
    """Applies the keys `decontaminate`, `decontaminate_keys` and `ngram`. A job without it gets it before encoding."""
    if not (given := settings.shared("decontaminate")):
        return NO_STEP
    finding = copy.copy(settings)
    finding.input, finding.download_from = given, None
    try:
        files = find_inputs(finding, lambda name: format_of(name, text="lines"))
        keys, ngram = tuple(settings.shared("decontaminate_keys") or ()), settings.shared("ngram") or JobSettings.ngram
        matches, places, facts, digests = _indexed(tuple(files), keys, ngram, settings.shared("ftfy") is True)
    except UserError as error:
        raise UserError(f"In decontaminate: {str(error).replace(' input=', ' decontaminate=')}") from None
    log.info("Read %s to decontaminate against.", counted(facts.items, "evaluation item"))

    def apply(docs: Docs) -> Docs:
        items = matches([_strings_of(json.loads(text)) for text in docs.texts] if texts_are_json else docs.texts)
        return docs.drop(items >= 0, "contaminated", [places[item] for item in items[items >= 0].tolist()])

    versions = {"unicode": unicodedata.unidata_version}
    return Step(apply, False, recipe={"decontaminated": facts}, versions=versions, tracked=digests)


@functools.lru_cache(1)  # the points of a sweep mostly share it
def _indexed(
    files: tuple[InputFile, ...], keys: tuple[str, ...], ngram: int, use_ftfy: bool
) -> tuple[Callable[[list[str]], Any], list[str], Decontamination, dict[str, str]]:
    from lmprep_common.text.ngrams import NgramIndex  # on use, for start-up time

    root = os.path.commonprefix([file.path for file in files]).rpartition("/")[0]  # noqa: RUF071  # it may be a URL
    items, places, digests, unseen = [], [], {}, set(keys)
    for file in files:
        name, digest, has_text, record = file.path[len(root) + 1 :], hashlib.sha256(), False, None
        for place, record in _records(file, name, ngram):
            values = [column([record], key)[0] for key in keys] if keys and isinstance(record, Mapping) else record
            if unseen and values is not record:
                unseen -= {key for key, value in zip(keys, values, strict=True) if value is not None}
            if (item := _strings_of(values)).strip() or not isinstance(record, str):
                items.append(item)
                places.append(place)
                digest.update(f"{place}\0{item}\0".encode(errors="surrogatepass"))
                has_text = has_text or bool(item.strip())
        if not has_text:
            has = f" Its keys are {some_of(list(record), 20)}." if isinstance(record, Mapping) else ""
            raise UserError(f"{file.path} holds no text{f' at decontaminate_keys={list(keys)}' * bool(keys)}.{has}")
        digests[f"decontaminate={name}"] = digest.hexdigest()
    if unseen:
        raise UserError(f"no item has the key {min(unseen)!r}. Take it out of decontaminate_keys.")
    whole = hashlib.sha256("\0".join(sorted(items)).encode(errors="surrogatepass")).hexdigest()
    index = NgramIndex(Cleaner(use_ftfy, None).fix_batch(items), ngram)  # repaired as the documents are
    if index.too_short == len(items):
        raise UserError(f"every item has fewer than ngram={ngram} words, so none could match. Lower ngram.")
    if index.too_short:
        log.warning(
            "warning: %s of %s cannot match, having fewer than ngram=%d words. A lower ngram finds more.",
            *(f"{index.too_short:,}", counted(len(items), "evaluation item"), ngram),
        )
    return index.matches, places, Decontamination(ngram, len(items), index.too_short, whole), digests


def _records(file: InputFile, name: str, ngram: int) -> Iterator[tuple[str, Any]]:
    options, lines = ReadOptions(JobSettings.max_record_bytes, JobSettings.batch_bytes), 0
    for segment in range(segment_count(file, options.batch_bytes)):
        before = lines
        for batch in read_segment(file, segment, options):
            records = Records(batch, name, options)
            for number, (line, record) in enumerate(records.values()):
                place = records.place(line, before if batch.lines_before is None else batch.lines_before)
                if isinstance(record, BadRecord):
                    raise UserError(f"{place}: {record.reason}: {record.detail.partition('; for plain')[0]}.")
                is_first_row = batch.kind in ("csv", "tsv") and not lines and not number
                if is_first_row and len((names := " ".join(record)).split()) >= ngram:  # no header, as in MMLU
                    yield f"{name}, first row", names
                yield place, record
            lines += records.line_count


def _strings_of(value: Any) -> str:
    if isinstance(value, str):
        return value
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return "\n".join(map(_strings_of, inner))
