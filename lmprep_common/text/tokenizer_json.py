"""The parts of the tokenizer.json format that several files need."""

import codecs
from typing import Any

import orjson

from lmprep_common import UserError

Json = dict[str, Any]

# The keys of an entry in `added_tokens` that say where the token is matched.
MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def _byte_alphabet() -> dict[str, int]:
    """A visible character of Latin-1 stands for its own byte. The other bytes take the characters from U+0100 on."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = {chr(byte): byte for byte in visible}
    for number, byte in enumerate(sorted(set(range(256)) - set(visible))):
        alphabet[chr(256 + number)] = byte
    return alphabet


# The byte that each character of a byte-level vocabulary stands for.
BYTE_OF = _byte_alphabet()


def parse_json(content: bytes, name: str) -> Json:
    """The object in a file's content. `name` is for the error's message."""
    try:
        parsed = orjson.loads(content.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise UserError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise UserError(f"{name} does not hold a JSON object.")
    return parsed


def special_token(content: str, token_id: int) -> Json:
    """An entry of `added_tokens` for a special token that is matched wherever it is spelled."""
    return {"id": token_id, "content": content, "special": True} | dict.fromkeys(MATCHING_FLAGS, False)


def normalizers_of(spec: Json) -> list[Json]:
    return _steps_of(spec.get("normalizer"), "normalizers")


def pre_tokenizers_of(spec: Json) -> list[Json]:
    return _steps_of(spec.get("pre_tokenizer"), "pretokenizers")


def _steps_of(component: Json | None, key_of_sequence: str) -> list[Json]:
    """A component is absent, one step, or a sequence of steps."""
    if not component:
        return []
    return component.get(key_of_sequence, [component])


def character_ranges(codes: str) -> list[str]:
    """Turns hexadecimal codes and ranges, as in "61 63-65", into parts of a character class: ["a", "c-e"]."""
    ranges = []
    for span in codes.split():
        ends = [chr(int(code, 16)) for code in span.split("-")]
        ranges.append("-".join(ends))
    return ranges
