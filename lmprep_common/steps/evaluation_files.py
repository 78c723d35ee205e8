"""Reads the evaluation items in the files that the key `decontaminate` names."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lmprep_common import UserError
from lmprep_common.messages import some_of
from lmprep_common.reading.batches import BadRecord, ReadOptions
from lmprep_common.reading.fields import value_at
from lmprep_common.reading.files import InputFile
from lmprep_common.reading.records import records_of
from lmprep_common.settings import JobSettings
from lmprep_common.steps.evaluation_items import examples_in, is_known_key, strings_around, strings_of

_MOST_WORDS_IN_A_COLUMNS_NAME = 3


class Item(NamedTuple):
    place: str  # as in "arc.jsonl, line 7"
    value: Any  # the record or example, or what `decontaminate_keys` picks of it
    text: str  # all the strings in that


@dataclass(kw_only=True)
class Evaluation:
    """All that a job's files of evaluation items hold."""

    items: list[Item] = field(default_factory=list)
    surroundings: list[Item] = field(default_factory=list)  # what records of many examples hold besides those
    digests: dict[str, str] = field(default_factory=dict)  # of the strings of each file's records, by its name
    is_regrouped: bool = False  # whether the items are other than the records


@dataclass(frozen=True, kw_only=True)
class ItemOptions:
    keys: tuple[str, ...]  # the key `decontaminate_keys`
    ngram: int
    as_published: bool  # whether to look for examples within records, and to tell an item's parts apart


def read_evaluation(files: Sequence[InputFile], options: ItemOptions) -> Evaluation:
    root = os.path.commonprefix([file.path for file in files]).rpartition("/")[0]  # noqa: RUF071  # it may be a URL
    evaluation = Evaluation()
    for file in files:
        _add_file(evaluation, file, file.path.removeprefix(root).lstrip("/"), options)
    for key in options.keys:
        if all(value_at(item.value, key) is None for item in evaluation.items) and not _held_examples(key, evaluation):
            raise UserError(f"no item has the key {key!r}. Take it out of decontaminate_keys.")
    return evaluation


def _held_examples(key: str, evaluation: Evaluation) -> bool:
    return any(value_at(around.value, key) is not None for around in evaluation.surroundings)


def _add_file(evaluation: Evaluation, file: InputFile, name: str, options: ItemOptions) -> None:
    records = list(_records_in(file, name, options))
    digest = hashlib.sha256()
    items = []
    last = None
    for place, record in records:
        if isinstance(record, str) and not record.strip():
            continue
        whole = _item(place, record, options.keys)
        digest.update(f"{place}\0{whole.text}\0".encode(errors="surrogatepass"))
        # The keys may name what holds the examples, or else fields of each example.
        are_keys_used = bool(options.keys and whole.text.strip())
        holder = whole.value if are_keys_used else record
        examples = examples_in(holder, is_whole_file=len(records) == 1) if options.as_published else []
        last = examples[-1].value if examples else record
        if not examples:
            items.append(whole)
            continue
        evaluation.is_regrouped = True
        keys_of_examples = () if are_keys_used else options.keys
        items += [_item(f"{place}, {path}", example, keys_of_examples) for path, example in examples]
        if not keys_of_examples:
            evaluation.surroundings.append(Item(place, holder, strings_around(holder, examples)))
    if not any(item.text.strip() for item in items):
        where = f" at decontaminate_keys={list(options.keys)}" if options.keys else ""
        keys_found = f" Its keys are {some_of(list(last), 20)}." if isinstance(last, Mapping) else ""
        raise UserError(f"{file.path} holds no text{where}.{keys_found}")
    evaluation.items += items
    evaluation.digests[name] = digest.hexdigest()


def _item(place: str, record: Any, keys: tuple[str, ...]) -> Item:
    if keys and isinstance(record, Mapping):
        record = {key: value_at(record, key) for key in keys}
    return Item(place, record, strings_of(record))


def _records_in(file: InputFile, name: str, options: ItemOptions) -> Iterator[tuple[str, Any]]:
    """Each record with its place. A table without a header, as MMLU's are, gives lists of cells."""
    reading = ReadOptions(max_record_bytes=JobSettings.max_record_bytes, batch_bytes=JobSettings.batch_bytes)
    has_header = None
    for record in records_of(file, reading):
        value = record.value
        if isinstance(value, BadRecord):
            raise UserError(f"{record.place(name)}: {value.reason}: {value.detail.partition('; for plain')[0]}.")
        if record.is_csv_row and has_header is None:
            has_header = _is_header(list(value), options)
            if not has_header:
                yield f"{name}, first row", list(value)
        if record.is_csv_row and not has_header and not options.keys:
            value = list(value.values())
        yield record.place(name), value


def _is_header(cells: list[str], options: ItemOptions) -> bool:
    if len(" ".join(cells).split()) >= options.ngram:
        return False
    if not options.as_published or any(len(cell) > 1 and is_known_key(cell) for cell in cells):
        return True
    return all(len(cell.split()) <= _MOST_WORDS_IN_A_COLUMNS_NAME and "?" not in cell for cell in cells)
