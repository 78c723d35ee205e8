"""Equals `ftfy.fix_text` on every input, and calls it only for the lines that need it.

ftfy works line by line and repeats its fixers until a line stops changing. Nearly all lines need nothing but
straight quotes. RE2 scans, built from ftfy's own tables, find the others. All this rests on the order and the reach
of ftfy's fixers, so it is used only with the versions in versions.py.
"""

import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import ftfy
import numpy as np
import re2
from ftfy import badness, chardata, fixes

_CURLY_QUOTES = "\u02bc\u2018\u2019\u201a\u201b“”„‟"
# The other characters that one of ftfy's fixers replaces or removes, wherever they stand.
_REPLACED = [*chardata.LIGATURES, *chardata.WIDTH_MAP, *chardata.CONTROL_CHARS, *map(ord, "\r\u2028\u2029")]
_TERMINAL_ESCAPE = r"\x1b"
_REACH = 2  # ftfy's signs of mojibake hold no more ASCII characters in a row
# UTF-8 has neither of these two bytes.
_BORDER = b"\xff"  # marks the end of a text in a batch
_GAP = b"\xfe"  # fills the room that a curly quote leaves
_AFTER_TEXT = b"\n" + _BORDER + b"\n"


class _Screens(NamedTuple):
    """The patterns for one way to treat HTML entities."""

    decodes_entities: bool
    needs_ftfy: Any  # finds what only ftfy itself can mend
    needs_work: Any  # finds that, and the characters that are simply replaced, other than quotes


class Shortcut:
    def __init__(self, normalizer: Any) -> None:
        self._normal_form = normalizer
        self._config = ftfy.TextFixerConfig(explain=False, normalization=normalizer)
        self._straight_quotes = {quote: fixes.uncurl_quotes(quote) for quote in _CURLY_QUOTES}
        self._replacements = {code: _fix_character(chr(code)) for code in [*_REPLACED, *map(ord, _CURLY_QUOTES)]}
        self._in_plain_text = _screens(decodes_entities=True)
        self._in_html = _screens(decodes_entities=False)
        self._entity = _compile(chardata.HTML_ENTITY_RE.pattern)

    def fix(self, text: str) -> str:
        if self._has_line_that_ftfy_cuts(text):
            return ftfy.fix_text(text, self._config)
        try:
            data = text.encode()
        except UnicodeEncodeError:  # a lone surrogate
            return ftfy.fix_text(text, self._config)
        if not self._in_plain_text.needs_work.search(data) and self._is_normal(text):
            return self._uncurl(text)
        # From the first line that holds a `<`, ftfy takes the document for HTML and leaves entities alone.
        bracket = data.find(b"<")
        html_start = len(data) if bracket < 0 else data.rfind(b"\n", 0, bracket) + 1
        plain_text = self._fix_lines(data[:html_start], self._in_plain_text)
        return plain_text + self._fix_lines(data[html_start:], self._in_html)

    def fix_utf8(self, texts: list[bytes]) -> list[bytes]:
        """Screens a whole batch at once, and decodes only its suspects. A text that needs nothing stays that object."""
        data = bytearray(_AFTER_TEXT).join([*texts, b""])
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        ends = np.cumsum(lengths + len(_AFTER_TEXT))
        suspects = self._suspects(data, ends)
        suspects.update(np.flatnonzero(lengths >= self._config.max_decode_length).tolist())
        quote_places = _uncurl_in_place(data)
        with_quotes = set(ends.searchsorted(quote_places, "right").tolist())

        fixed = list(texts)
        for index in with_quotes - suspects:
            stop = ends[index] - len(_AFTER_TEXT)
            fixed[index] = bytes(data[stop - len(texts[index]) : stop].replace(_GAP, b""))
        for index in suspects:
            fixed[index] = self.fix(texts[index].decode()).encode()
        return fixed

    def _suspects(self, data: bytearray, ends: np.ndarray) -> set[int]:
        """The numbers of the texts in a joined batch that may need more than straight quotes."""
        context = _non_ascii_context(data)
        context_ends = np.flatnonzero(np.frombuffer(context, np.uint8) == ord(_BORDER)) + len(_BORDER + b"\n")
        suspects = set(_texts_matching(self._in_html.needs_work, context, context_ends))
        suspects.update(_texts_matching(self._entity, data, ends))  # entities are ASCII, so the context lacks them
        decoded = context.decode(errors="surrogateescape")
        if not self._is_normal(decoded):
            parts = decoded.split(_BORDER.decode(errors="surrogateescape"))
            suspects.update(index for index, part in enumerate(parts) if not self._is_normal(part))
        return suspects

    def _has_line_that_ftfy_cuts(self, text: str) -> bool:
        longest = self._config.max_decode_length
        return len(text) >= longest and max(map(len, text.split("\n"))) >= longest

    def _fix_lines(self, data: bytes, screens: _Screens) -> str:
        pieces = []
        position = 0
        while position < len(data) and (match := screens.needs_work.search(data, position)):
            line_start = max(position, data.rfind(b"\n", position, match.start()) + 1)
            line_break = data.find(b"\n", match.start())
            line_end = len(data) if line_break < 0 else line_break + 1
            pieces.append(self._fix_quiet_lines(data[position:line_start].decode(), screens))
            pieces.append(self._fix_line(data[line_start:line_end].decode(), screens))
            position = line_end
        pieces.append(self._fix_quiet_lines(data[position:].decode(), screens))
        return "".join(pieces)

    def _fix_quiet_lines(self, text: str, screens: _Screens) -> str:
        """Fixes lines that passed the screen. Straightening a quote cannot give ftfy anything more to do."""
        if self._is_normal(text):
            return self._uncurl(text)
        pieces = []
        for line in re.findall("[^\n]*\n|[^\n]+", text):
            if self._is_normal(line):
                pieces.append(self._uncurl(line))
            else:
                pieces.append(self._fix_line(line, screens))
        return "".join(pieces)

    def _fix_line(self, line: str, screens: _Screens) -> str:
        if not screens.needs_ftfy.search(line.encode()):
            # This is ftfy's first round. It is the result if a second round would find nothing to do.
            fixed = line.replace("\r\n", "\n").translate(self._replacements)
            if self._normal_form:
                fixed = unicodedata.normalize(self._normal_form, fixed)
            if not screens.needs_work.search(fixed.encode()):
                return self._uncurl(fixed)
        return ftfy.fix_text(line, self._config._replace(unescape_html=screens.decodes_entities))

    def _is_normal(self, text: str) -> bool:
        return not self._normal_form or unicodedata.is_normalized(self._normal_form, text)

    def _uncurl(self, text: str) -> str:
        if not text.isascii():
            for curly, straight in self._straight_quotes.items():
                if curly in text:
                    text = text.replace(curly, straight)
        return text


def _non_ascii_context(data: bytearray) -> bytes:
    """The control characters and all that is beyond ASCII in `data`, with the plain ASCII within their reach."""
    codes = np.frombuffer(data, np.int8)  # signed, so that all beyond ASCII is below the space
    kept = (codes < ord(" ")) & (codes != ord("\n")) | (codes == 0x7F)
    for _ in range(_REACH):
        near = kept[1:] | kept[:-1]
        kept[1:] = near
        kept[:-1] |= near
    return codes[kept].tobytes()


def _texts_matching(pattern: Any, data: bytes | bytearray, ends: np.ndarray) -> Iterator[int]:
    """The numbers of the joined texts in which a match ends. One may start in the line break before its text."""
    position = 0
    while position < len(data) and (match := pattern.search(data, position)):
        index = int(ends.searchsorted(match.end() - 1, "right"))
        yield index
        position = int(ends[index]) - 1


def _uncurl_in_place(data: bytearray) -> np.ndarray:
    """Straightens the curly quotes, whose later bytes become gaps, and gives their places."""
    codes = np.frombuffer(data, np.uint8)
    # U+2018 to U+201F are E2 80 98 to E2 80 9F. The first four are single quotes.
    quotes = np.flatnonzero(codes == 0xE2)
    last_bytes = codes[quotes + 2]
    quotes = quotes[(codes[quotes + 1] == 0x80) & (last_bytes >= 0x98) & (last_bytes <= 0x9F)]
    codes[quotes] = np.where(codes[quotes + 2] < 0x9C, ord("'"), ord('"'))
    codes[quotes + 1] = ord(_GAP)
    codes[quotes + 2] = ord(_GAP)
    # U+02BC, the apostrophe that counts as a letter, is CA BC.
    apostrophes = np.flatnonzero(codes == 0xCA)
    apostrophes = apostrophes[codes[apostrophes + 1] == 0xBC]
    codes[apostrophes] = ord("'")
    codes[apostrophes + 1] = ord(_GAP)
    return np.append(quotes, apostrophes)


def _fix_character(character: str) -> str:
    """What the fixers that replace single characters make of one, in ftfy's order."""
    text = fixes.fix_latin_ligatures(character)
    text = fixes.fix_character_width(text)
    text = fixes.uncurl_quotes(text)
    text = fixes.fix_line_breaks(text)
    return fixes.remove_control_chars(text)


def _screens(decodes_entities: bool) -> _Screens:
    needs_ftfy = f"{_mojibake_pattern()}|{_TERMINAL_ESCAPE}"
    if decodes_entities:
        needs_ftfy += f"|{chardata.HTML_ENTITY_RE.pattern}"
    needs_work = f"{needs_ftfy}|{_character_class(_REPLACED)}"
    return _Screens(decodes_entities, _compile(needs_ftfy), _compile(needs_work))


def _mojibake_pattern() -> str:
    """Rewrites ftfy's verbose badness pattern for RE2, whose \\s and \\w are ASCII. It may match more, never less."""
    rewritten = {
        r"\s": _character_class(code for code in range(0x3001) if chr(code).isspace()),
        r"\w": rf"[0-9A-Za-z_\x{{aa}}-\x{{{sys.maxunicode:x}}}]",
    }
    # Each piece is a character class, a comment, one of those two escapes, or any other visible character.
    pieces = re.findall(r"\[[^\]]*\]|#[^\n]*|\\[sw]|\S", badness.BADNESS_RE.pattern)
    return "".join(rewritten.get(piece, piece) for piece in pieces if not piece.startswith("#"))


def _character_class(codes: Iterable[int]) -> str:
    return "[" + "".join(rf"\x{{{code:x}}}" for code in codes) + "]"


def _compile(pattern: str) -> Any:
    options = re2.Options()
    options.max_mem = 32 << 20  # short of memory, RE2 leaves its DFA for a far slower engine
    return re2.compile(f"(?m){pattern}".encode(), options)
