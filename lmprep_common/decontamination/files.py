"""Reads the evaluation items in the files that the key `decontaminate` names."""

import hashlib
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lmprep_common import UserError
from lmprep_common.decontamination.items import examples_in, is_known_key, is_question_key, strings_around, strings_of
from lmprep_common.decontamination.words import words_of
from lmprep_common.messages import some_of
from lmprep_common.reading.batches import BadRecord, ReadOptions
from lmprep_common.reading.fields import value_at
from lmprep_common.reading.files import InputFile
from lmprep_common.reading.records import records_of
from lmprep_common.settings import JobSettings

_MOST_WORDS_IN_A_COLUMNS_NAME = 3
_MOST_WORDS_IN_AN_UNKNOWN_HEADER = JobSettings.min_item_words - 1
_MOST_TITLE_ROWS = 10


class _Row(NamedTuple):
    place: str
    cells: list[str]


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
    for as_read in records:
        place, record, _ = as_read
        if isinstance(record, str) and not record.strip():
            continue
        whole = _item(place, record, options.keys) if options.keys else as_read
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


def _records_in(file: InputFile, name: str, options: ItemOptions) -> Iterator[Item]:
    reading = ReadOptions(
        max_record_bytes=JobSettings.max_record_bytes, batch_bytes=JobSettings.batch_bytes, rows_as_lists=True
    )
    rows = []
    for record in records_of(file, reading):
        place = record.place(name)
        value = record.value
        if isinstance(value, BadRecord):
            raise UserError(f"{place}: {value.reason}: {value.detail}.")
        if record.is_csv_row:
            rows.append(_Row(place, value))
        else:
            yield _item(place, dict(value) if isinstance(value, Mapping) else value, ())
    if rows:
        yield from _records_of_table(rows, name, options)


def _records_of_table(rows: list[_Row], name: str, options: ItemOptions) -> Iterator[Item]:
    """A table without a header, as MMLU's are, gives lists of cells."""
    first = _first_below_title(rows)
    names = [cell.strip() for cell in rows[first].cells]
    if not options.keys and not _is_header(names, options):
        # What stands above may be a title, but it is safer to take it for items.
        top = [cell.strip() for cell in rows[0].cells]
        yield Item(f"{name}, first row", top, " ".join(top))
        for place, cells in rows[1:]:
            yield _item(place, cells, ())
        return
    for place, cells in rows[first + 1 :]:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(f"{place} has {len(cells)} fields, and the header {len(names)}. Quote a text with a comma.")
        record: dict[str, str] = {}
        for column, cell in zip(names, cells, strict=False):
            record[column] = f"{record[column]}\n{cell}" if column in record else cell
        yield _item(place, record, ())


def _first_below_title(rows: list[_Row]) -> int:
    """The row that names a column of questions; or else the first that fills most columns, as no title does."""
    first_rows = [row.cells for row in rows[:_MOST_TITLE_ROWS]]
    for number, cells in enumerate(first_rows):
        if any(len(cell) > 1 and is_question_key(cell) for cell in cells) and not any(map(_is_prose, cells)):
            return number
    width = statistics.median_high(len(row.cells) for row in rows)
    for number, cells in enumerate(first_rows):
        if sum(bool(cell.strip()) for cell in cells) > width / 2:
            return number
    return 0


def _names_a_part(cells: list[str]) -> bool:
    return any(len(cell.strip()) > 1 and is_known_key(cell) for cell in cells) and not any(map(_is_prose, cells))


def _is_header(cells: list[str], options: ItemOptions) -> bool:
    if options.as_published and _names_a_part(cells):
        return True
    if len(" ".join(cells).split()) >= options.ngram:
        return False
    if not options.as_published:
        return True
    # Taking a header for an item is harmless, and the reverse is not. `words_of` also counts in Chinese and Thai.
    is_long = len(words_of(" ".join(cells))) > _MOST_WORDS_IN_AN_UNKNOWN_HEADER
    return not is_long and not any(map(_is_prose, cells))


def _is_prose(cell: str) -> bool:
    return len(cell.split()) > _MOST_WORDS_IN_A_COLUMNS_NAME or cell.endswith(("?", "？"))
