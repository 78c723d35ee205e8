"""Finds the examples in a benchmark's record, and the question, choices and answers in each, as they are published.

Keys are known by their names, in any case and without a number or letter at their end: `option_a` is an option.
Records are plain data: dicts, lists and scalars.
"""

import functools
import re
import string
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple


class _Kind(Enum):
    QUESTION = auto()
    CHOICE = auto()
    ANSWER = auto()
    LABEL = auto()  # an id, a label or another note that pages do not show within the item
    EXAMPLES = auto()
    OTHER = auto()


# If an item has several of these, the first in this list is its question.
_QUESTION_NAMES = "question stem query problem q goal input prompt sentence premise ctx instruction"
_NAMES = {
    _Kind.QUESTION: _QUESTION_NAMES,
    _Kind.CHOICE: "choice option op ending candidate sol distractor incorrectanswer targetscore mctarget",
    _Kind.ANSWER: "answer ans correctanswer bestanswer target output solution response completion gold reference",
    _Kind.LABEL: (
        "id idx index uid uuid qid questionid taskid label answerkey key role from type subject category source split "
        "task level language lang url meta metadata"
    ),
    _Kind.EXAMPLES: "example data item instance row record sample",
}
_KIND_OF_NAME = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_RANK_OF_QUESTION = {name: rank for rank, name in enumerate(_QUESTION_NAMES.split())}

# BIG-Bench Hard writes the choices into the question.
_INLINE_CHOICES = re.compile(r"\n(?:Options:\s*)?\(A\) ")
_INLINE_LABEL = re.compile(r"\n\([B-Z]\) ")

_NUMBERS = [str(number) for number in range(1, 27)]
_ROMAN_NUMBERS = ["i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x"]
_BEFORE_CHOICES = ("Options", "Choices", "Answer choices")
_BEFORE_ANSWER = ("A", "Answer", "The answer is")
_MOST_ANSWERS = 10
_MOST_SPACES_IN_A_LABEL = 6


class Example(NamedTuple):
    path: str  # where it stands within its record, as in "examples[3]"; empty if it is the whole record
    value: Any


class _Key(NamedTuple):
    kind: _Kind
    name: str = ""


def strings_of(value: Any) -> str:
    """All the strings in a value, in order, one to a line."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return "\n".join([inner if isinstance(inner, str) else strings_of(inner) for inner in value])
    return ""


def is_known_key(key: str) -> bool:
    return _key(key).kind is not _Kind.OTHER


def is_question_key(key: str) -> bool:
    return _key(key).kind is _Kind.QUESTION


def examples_in(record: Any, is_whole_file: bool) -> list[Example]:
    """The examples that a record holds, at any depth. Most records are one themselves, and hold none."""
    return list(_examples_below(record, "", is_whole_file))


def strings_around(record: Any, examples: list[Example]) -> str:
    """The strings of a record that are in none of its examples, such as a passage that they all ask about."""
    inside = {id(example.value) for example in examples}

    def outside(value: Any) -> Iterator[str]:
        if id(value) in inside:
            return
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                yield from outside(inner)

    return "\n".join(outside(record))


def _examples_below(value: Any, path: str, is_whole_file: bool) -> Iterator[Example]:
    if not isinstance(value, dict) or _has_question(value):
        return
    for key, inner in value.items():
        kind = _key(key).kind
        place = f"{path}.{key}" if path else str(key)
        if isinstance(inner, dict):
            if _has_question(inner):  # as in an object of examples by their ids
                yield Example(place, inner)
            else:
                yield from _examples_below(inner, place, is_whole_file)
        elif isinstance(inner, list) and kind not in (_Kind.CHOICE, _Kind.ANSWER, _Kind.LABEL):
            for number, element in enumerate(inner):
                below = list(_examples_below(element, f"{place}[{number}]", is_whole_file=False))
                if below:
                    yield from below
                elif _is_example(element, kind, is_whole_file):
                    yield Example(f"{place}[{number}]", element)


def _is_example(element: Any, kind_of_list: _Kind, is_whole_file: bool) -> bool:
    if isinstance(element, dict) and ("role" in element or "from" in element):  # a message of a conversation
        return False
    if kind_of_list is _Kind.QUESTION or _has_question(element):
        return True
    # With no question to go by, only a file that is one record is taken for a list of examples.
    return is_whole_file and (kind_of_list is _Kind.EXAMPLES or isinstance(element, dict))


def _has_question(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return any(not isinstance(value[key], list) for key in _question_keys(tuple(value)))


@functools.lru_cache(256)
def _question_keys(keys: tuple[Any, ...]) -> list[Any]:
    """Those of an object's keys that may hold its question, the likeliest first."""
    named = [key for key in keys if _key(key).kind is _Kind.QUESTION]
    return sorted(named, key=lambda key: _RANK_OF_QUESTION[_key(key).name])


def question_of(item: Any) -> str:
    """What the item asks, without its choices. An item of plain text is its own question."""
    return _INLINE_CHOICES.split(_whole_question(item), 1)[0]


def _whole_question(item: Any) -> str:
    if isinstance(item, str):
        return item
    if isinstance(item, dict):
        if len(item) == 1:
            return _whole_question(*item.values())
        for key in _question_keys(tuple(item)):
            question = _whole_question(item[key])
            if question.strip():
                return question
    # No key says which it is. An id has no spaces, and a chat's system message asks nothing.
    candidates = [text for kind, text in _parts_of(item) if kind is _Kind.OTHER]
    asking = [text for text in candidates if text.rstrip().endswith(("?", "？"))]
    worded = [text for text in candidates if " " in text or not text.isascii()]
    return next(iter(asking or worded or candidates), "")


class Wordings(NamedTuple):
    """The ways in which a page may show an item from its question on."""

    plain: str  # in the item's own words alone
    marked: list[str]  # with labels, or with words such as "Answer"


def wordings_of(item: Any) -> Iterator[Wordings]:
    """For an item whose question is too short to be known by itself: the question with what may follow it."""
    whole_question = _whole_question(item)
    question, *inline = _INLINE_CHOICES.split(whole_question, 1)
    all_parts = list(_parts_of(item))
    parts = [part for part in all_parts if part.text != whole_question]
    answers = [text for kind, text in parts if kind is _Kind.ANSWER]
    choices = [text for kind, text in parts if kind is _Kind.CHOICE]
    others = [text for kind, text in parts if kind in (_Kind.OTHER, _Kind.QUESTION)]
    if len(choices) == 1:
        answers += choices
        choices = []
    if inline:
        choices = _INLINE_LABEL.split(inline[0])
    elif not choices and len(others) > 1:  # as in a table without a header
        choices = others
    elif not choices and len(answers) > 1:  # as under answerA, answerB and answerC
        choices = answers

    yield Wordings("\n".join(text for _, text in all_parts), [])
    if choices:
        yield Wordings("\n".join([question, *choices]), _with_labels(question, choices))
    if choices is others and len(others[-1].strip()) == 1:  # the last column names the right choice
        yield Wordings("\n".join([question, *others[:-1]]), _with_labels(question, others[:-1]))
    for answer in (answers or others)[:_MOST_ANSWERS]:
        yield Wordings(f"{question}\n{answer}", [f"{question}\n{lead} {answer}" for lead in _BEFORE_ANSWER])


def _with_labels(question: str, choices: list[str]) -> list[str]:
    def labelled(labels: Sequence[str], form: str = "{0} {1}") -> str:
        return "\n".join(map(form.format, labels, choices))

    lettered = labelled(string.ascii_uppercase)
    lists = [lettered, labelled(_NUMBERS), labelled(_ROMAN_NUMBERS), labelled(string.ascii_uppercase, "{1} {0}")]
    lists += [f"{lead} {lettered}" for lead in _BEFORE_CHOICES]
    return [f"{question}\n{each}" for each in lists]


class _Part(NamedTuple):
    kind: _Kind  # by the nearest key above it that is known
    text: str


def _parts_of(value: Any, kind: _Kind = _Kind.OTHER) -> Iterator[_Part]:
    """The texts of an item that a page may show, in order."""
    if isinstance(value, str):
        if value.strip():
            yield _Part(kind, value)
    elif isinstance(value, dict):
        if "system" in (value.get("role"), value.get("from")):
            return
        for key in _with_choices_in_order(tuple(value)):
            inner = value[key]
            inner_kind = _key(key).kind
            if kind is _Kind.CHOICE and inner_kind is _Kind.OTHER and isinstance(inner, int | float):
                yield _Part(kind, str(key))  # BIG-bench gives its choices as the keys of an object of scores
            elif inner_kind is not _Kind.LABEL:
                yield from _parts_of(inner, kind if inner_kind in (_Kind.OTHER, _Kind.EXAMPLES) else inner_kind)
            elif isinstance(inner, str) and inner.count(" ") > _MOST_SPACES_IN_A_LABEL:  # as a translation's source
                yield _Part(kind, inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _parts_of(inner, kind)
    elif kind in (_Kind.CHOICE, _Kind.ANSWER) and isinstance(value, int | float):
        yield _Part(kind, str(value))


@functools.lru_cache(256)
def _with_choices_in_order(keys: tuple[Any, ...]) -> list[Any]:
    """A page shows A before B, and option 1 before option 2, in whichever order a file has them."""
    choices = [key for key in keys if _key(key).kind is _Kind.CHOICE]
    in_order = iter(sorted(choices, key=lambda key: (len(str(key)), str(key))))
    return [next(in_order) if key in choices else key for key in keys]


@functools.lru_cache(4096)
def _key(key: Any) -> _Key:
    name = re.sub("[^a-z]", "", str(key).rpartition(".")[2].lower())
    if re.fullmatch("[A-Ja-j]", str(key)):  # also in {"q": ..., "a": ...}, whose one choice is read as its answer
        return _Key(_Kind.CHOICE)
    without_letter = re.sub("(?<=..)[a-e]$", "", name)
    for known in (name, name.removesuffix("s"), without_letter, name.removesuffix("text")):
        if known in _KIND_OF_NAME:
            return _Key(_KIND_OF_NAME[known], known)
    return _Key(_Kind.OTHER)
