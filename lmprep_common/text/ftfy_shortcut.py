"""Equals `ftfy.fix_text` on every input, and calls it only for the lines that need it.

ftfy works line by line and repeats its fixers until a line stops changing. Nearly all lines need nothing but
straight quotes. One RE2 scan, built from ftfy's own tables, finds the others.
"""

import re
import sys
import unicodedata
from collections.abc import Iterable
from typing import Any

import ftfy
import numpy as np
import re2
from ftfy import badness, chardata, fixes

# The shortcut rests on the order and the reach of ftfy's fixers. Add a version once the tests pass on it.
CHECKED_FTFY_VERSIONS = ("6.3.1",)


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
        # Text that passes this one is in normal form too, which spares it a second scan.
        unsettled = _unsettled_pattern(normalizer)
        self._needs_a_look = _compile(f"{needs_ftfy[True]}|{_character_class(replaced)}{unsettled}")

    def fix(self, text: str) -> str:
        longest = self._config.max_decode_length  # ftfy cuts longer lines into pieces
        if len(text) >= longest and max(map(len, text.split("\n"))) >= longest:
            return ftfy.fix_text(text, self._config)
        try:
            data = text.encode()
        except UnicodeEncodeError:
            return ftfy.fix_text(text, self._config)
        if not self._needs_a_look.search(data):
            return self._uncurl(text)
        # From the first line that holds a `<`, ftfy takes the document for HTML and leaves entities alone.
        bracket = data.find(b"<")
        html_start = len(data) if bracket < 0 else data.rfind(b"\n", 0, bracket) + 1
        return self._fix_lines(data[:html_start], True) + self._fix_lines(data[html_start:], False)

    def fix_batch(self, texts: list[str]) -> list[str]:
        """Short texts are screened as the lines of one: a call of RE2 costs as much as 500 bytes."""
        lengths = list(map(len, texts))
        if sum(lengths) >= 500 * len(texts) or max(lengths) >= self._config.max_decode_length:
            return list(map(self.fix, texts))
        try:
            each = list(map(str.encode, texts))
        except UnicodeEncodeError:
            return list(map(self.fix, texts))
        data, ends = b"\n".join(each), np.cumsum(np.fromiter(map(len, each), np.int64, len(each)) + 1)
        fixed = [t if t.isascii() else self._uncurl(t) if self._is_normal(t) else self.fix(t) for t in texts]
        position = 0
        while position < len(data) and (match := self._needs_work[True].search(data, position)):
            index = ends.searchsorted(match.start(), "right")
            fixed[index], position = self.fix(texts[index]), int(ends[index])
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


def _fix_character(text: str) -> str:
    text = fixes.uncurl_quotes(fixes.fix_character_width(fixes.fix_latin_ligatures(text)))
    return fixes.remove_control_chars(fixes.fix_line_breaks(text))


def _mojibake_pattern() -> str:
    """ftfy's verbose badness pattern for RE2, whose \\s and \\w are ASCII. It may match more, never less."""
    spaces = _character_class(code for code in range(0x3001) if chr(code).isspace())
    word = rf"[0-9A-Za-z_\x{{aa}}-\x{{{sys.maxunicode:x}}}]"
    pieces = re.findall(r"\[[^\]]*\]|#[^\n]*|\\[sw]|\S", badness.BADNESS_RE.pattern)
    return "".join({r"\s": spaces, r"\w": word}.get(piece, piece) for piece in pieces if piece[0] != "#")


def _unsettled_pattern(form: Any) -> str:
    """Matches in all text that `form` could change. No Latin letter or punctuation joins the character before it."""
    if not form:
        return ""
    latin = [*range(0x300), *range(0x2000, 0x20D0)]
    return "|[^" + _character_class(code for code in latin if unicodedata.is_normalized(form, chr(code)))[1:]


def _character_class(codes: Iterable[int]) -> str:
    return "[" + "".join(rf"\x{{{code:x}}}" for code in codes) + "]"


def _compile(pattern: str) -> Any:
    options = re2.Options()
    options.max_mem = 32 << 20  # short of memory, RE2 leaves its DFA for a far slower engine
    return re2.compile(f"(?m){pattern}".encode(), options)
