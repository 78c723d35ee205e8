"""Equals `ftfy.fix_text` on every input, and calls it only for the lines that need it.

ftfy works line by line and repeats its fixers until a line stops changing. Nearly all lines need nothing but
straight quotes. RE2 scans, built from ftfy's own tables, find the others.
"""

import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import ftfy
import numpy as np
import re2
from ftfy import badness, chardata, fixes

# The shortcut rests on the order and the reach of ftfy's fixers. Add a version once the tests pass on it.
CHECKED_FTFY_VERSIONS = ("6.3.1",)
_REACH = 2  # ftfy's signs of mojibake hold no more ASCII characters in a row
_BETWEEN, _GAP = b"\n\xff\n", b"\xfe"  # UTF-8 has neither of the high bytes


class Shortcut:
    def __init__(self, normalizer: Any) -> None:
        self._form = normalizer
        self._config = ftfy.TextFixerConfig(explain=False, normalization=normalizer)
        self._quotes = [(quote, fixes.uncurl_quotes(quote)) for quote in "\u02bc\u2018\u2019\u201a\u201b“”„‟"]
        # What the fixers that replace single characters make of each one, in ftfy's order.
        replaced = [*chardata.LIGATURES, *chardata.WIDTH_MAP, *chardata.CONTROL_CHARS, *b"\r", 0x2028, 0x2029]
        self._table = {code: _fix_character(chr(code)) for code in [*replaced, *(ord(q) for q, _ in self._quotes)]}
        # Both screens are indexed by whether entities are still decoded.
        needs_ftfy = [_mojibake_pattern() + r"|\x1b"]
        needs_ftfy.append(f"{needs_ftfy[0]}|{chardata.HTML_ENTITY_RE.pattern}")
        self._needs_ftfy = [_compile(pattern) for pattern in needs_ftfy]
        self._needs_work = [_compile(f"{pattern}|{_character_class(replaced)}") for pattern in needs_ftfy]
        self._entity = _compile(chardata.HTML_ENTITY_RE.pattern)

    def fix(self, text: str) -> str:
        longest = self._config.max_decode_length  # ftfy cuts longer lines into pieces
        if len(text) >= longest and max(map(len, text.split("\n"))) >= longest:
            return ftfy.fix_text(text, self._config)
        try:
            data = text.encode()
        except UnicodeEncodeError:
            return ftfy.fix_text(text, self._config)
        if not self._needs_work[True].search(data) and self._is_normal(text):
            return self._uncurl(text)
        # From the first line that holds a `<`, ftfy takes the document for HTML and leaves entities alone.
        bracket = data.find(b"<")
        html_start = len(data) if bracket < 0 else data.rfind(b"\n", 0, bracket) + 1
        return self._fix_lines(data[:html_start], True) + self._fix_lines(data[html_start:], False)

    def fix_utf8(self, texts: list[bytes]) -> list[bytes]:
        """A whole batch is screened at once. Only its suspects are decoded."""
        data, lengths = bytearray(_BETWEEN).join([*texts, b""]), np.fromiter(map(len, texts), np.int64, len(texts))
        ends, gist = np.cumsum(lengths + len(_BETWEEN)), _gist(data)
        gist_ends = np.flatnonzero(np.frombuffer(gist, np.uint8) == _BETWEEN[1]) + 2
        suspects = {*_matching(self._needs_work[False], gist, gist_ends), *_matching(self._entity, data, ends)}
        suspects.update(np.flatnonzero(lengths >= self._config.max_decode_length).tolist())
        if not self._is_normal(whole := gist.decode(errors="surrogateescape")):
            suspects.update(n for n, each in enumerate(whole.split("\udcff")) if not self._is_normal(each))
        fixed = list(texts)
        for index in set(ends.searchsorted(_uncurl_in_place(data), "right").tolist()) - suspects:
            stop = ends[index] - len(_BETWEEN)
            fixed[index] = bytes(data[stop - len(texts[index]) : stop].replace(_GAP, b""))
        for index in suspects:
            fixed[index] = self.fix(texts[index].decode()).encode()
        return fixed

    def _fix_lines(self, data: bytes, entities: bool) -> str:
        pieces = []
        position = 0
        while position < len(data) and (match := self._needs_work[entities].search(data, position)):
            start = max(position, data.rfind(b"\n", position, match.start()) + 1)
            end = data.find(b"\n", match.start()) + 1 or len(data)
            pieces.append(self._fix_quiet_lines(data[position:start].decode(), entities))
            pieces.append(self._fix_line(data[start:end].decode(), entities))
            position = end
        pieces.append(self._fix_quiet_lines(data[position:].decode(), entities))
        return "".join(pieces)

    def _fix_quiet_lines(self, text: str, entities: bool) -> str:
        """Lines that passed the screen. Straightening a quote cannot give ftfy anything more to do."""
        if self._is_normal(text):
            return self._uncurl(text)
        lines = re.findall("[^\n]*\n|[^\n]+", text)
        return "".join(self._uncurl(ln) if self._is_normal(ln) else self._fix_line(ln, entities) for ln in lines)

    def _fix_line(self, line: str, entities: bool) -> str:
        if not self._needs_ftfy[entities].search(line.encode()):
            # This is ftfy's first round. It is the result if a second round would find nothing to do.
            fixed = line.replace("\r\n", "\n").translate(self._table)
            fixed = unicodedata.normalize(self._form, fixed) if self._form else fixed
            if not self._needs_work[entities].search(fixed.encode()):
                return self._uncurl(fixed)
        return ftfy.fix_text(line, self._config._replace(unescape_html=entities))

    def _is_normal(self, text: str) -> bool:
        return not self._form or unicodedata.is_normalized(self._form, text)

    def _uncurl(self, text: str) -> str:
        if not text.isascii():
            for curly, straight in self._quotes:
                if curly in text:
                    text = text.replace(curly, straight)
        return text


def _gist(data: bytearray) -> bytes:
    """Without the plain ASCII that is out of reach of any other character. Only an entity is lost with that."""
    codes = np.frombuffer(data, np.int8)  # signed, so that all beyond ASCII is below the space
    kept = (codes < ord(" ")) & (codes != ord("\n")) | (codes == 0x7F)
    for _ in range(_REACH):
        near = kept[1:] | kept[:-1]
        kept[1:] = near
        kept[:-1] |= near
    return codes[kept].tobytes()


def _matching(pattern: Any, data: bytes | bytearray, ends: np.ndarray) -> Iterator[int]:
    """The texts in which a match ends. One may start in the line break before its text."""
    position = 0
    while position < len(data) and (match := pattern.search(data, position)):
        yield (index := int(ends.searchsorted(match.end() - 1, "right")))
        position = int(ends[index]) - 1


def _uncurl_in_place(data: bytearray) -> np.ndarray:
    """Gives the places of the curly quotes, whose later bytes become gaps."""
    codes = np.frombuffer(data, np.uint8)
    general = np.flatnonzero(codes == 0xE2)
    general = general[(codes[general + 1] == 0x80) & (codes[general + 2] >> 3 == 0x98 >> 3)]  # U+2018 to U+201F
    codes[general] = np.where(codes[general + 2] < 0x9C, ord("'"), ord('"'))
    letters = np.flatnonzero(codes == 0xCA)
    letters = letters[codes[letters + 1] == 0xBC]  # U+02BC
    codes[letters] = ord("'")
    codes[general + 1] = codes[general + 2] = codes[letters + 1] = _GAP[0]
    return np.append(general, letters)


def _fix_character(text: str) -> str:
    text = fixes.uncurl_quotes(fixes.fix_character_width(fixes.fix_latin_ligatures(text)))
    return fixes.remove_control_chars(fixes.fix_line_breaks(text))


def _mojibake_pattern() -> str:
    """ftfy's verbose badness pattern for RE2, whose \\s and \\w are ASCII. It may match more, never less."""
    spaces = _character_class(code for code in range(0x3001) if chr(code).isspace())
    word = rf"[0-9A-Za-z_\x{{aa}}-\x{{{sys.maxunicode:x}}}]"
    pieces = re.findall(r"\[[^\]]*\]|#[^\n]*|\\[sw]|\S", badness.BADNESS_RE.pattern)
    return "".join({r"\s": spaces, r"\w": word}.get(piece, piece) for piece in pieces if piece[0] != "#")


def _character_class(codes: Iterable[int]) -> str:
    return "[" + "".join(rf"\x{{{code:x}}}" for code in codes) + "]"


def _compile(pattern: str) -> Any:
    options = re2.Options()
    options.max_mem = 32 << 20  # short of memory, RE2 leaves its DFA for a far slower engine
    return re2.compile(f"(?m){pattern}".encode(), options)
