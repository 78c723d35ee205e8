"""Equals `ftfy.fix_text` on every input, and calls its slow fixers only for the lines that need them.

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

_CURLY_QUOTES = "\u2018\u2019\u201a\u201b“”„‟"
# The other characters that one of ftfy's fixers replaces, wherever they stand.
_REPLACED = [*map(chr, chardata.LIGATURES), *map(chr, chardata.WIDTH_MAP), *"\r\u02bc\u2028\u2029"]
_REMOVED = list(map(chr, chardata.CONTROL_CHARS))  # among them is the one that starts a terminal's escape code
# A batch is screened in blocks of this size. ftfy's signs of mojibake hold no more ASCII characters in a row.
_BLOCK = np.dtype(np.uint16)
_DELETE = 0x7F  # the one control character of ASCII that is above the space
# UTF-8 has neither of these two bytes.
_BORDER = b"\xff"  # marks the end of a text in a batch
_GAP = b"\xfe"  # fills the room that a curly quote leaves
_AFTER_TEXT = b"\n" + _BORDER + b"\n"


class _Screen(NamedTuple):
    """There is one for each way to treat HTML entities."""

    decodes_entities: bool
    needs_work: Any  # a pattern that finds all that ftfy may change, but for quotes and the normal form


class Shortcut:
    def __init__(self, normalizer: Any) -> None:
        self._normal_form = normalizer
        self._config = ftfy.TextFixerConfig(explain=False, normalization=normalizer)
        self._straight_quotes = {quote: fixes.uncurl_quotes(quote) for quote in _CURLY_QUOTES}
        self._replacements = {character: _replacement_for(character) for character in _REPLACED}
        self._replaced = re.compile(_any_of(_REPLACED))
        self._removed = re.compile(_any_of(_REMOVED))
        mojibake = _mojibake_pattern()
        entity = chardata.HTML_ENTITY_RE.pattern
        always = f"{mojibake}|{_any_of(_REPLACED + _REMOVED)}"
        self._mojibake = _compile(mojibake)
        self._entity = _compile(entity)
        self._in_plain_text = _Screen(decodes_entities=True, needs_work=_compile(f"{always}|{entity}"))
        self._in_html = _Screen(decodes_entities=False, needs_work=_compile(always))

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
        if self._normal_form:
            # One combining mark makes Python normalize all that it is asked about, so it is asked text by text.
            parts = context.decode(errors="surrogateescape").split(_BORDER.decode(errors="surrogateescape"))
            suspects.update(
                index for index, part in enumerate(parts) if not part.isascii() and not self._is_normal(part)
            )
        return suspects

    def _has_line_that_ftfy_cuts(self, text: str) -> bool:
        longest = self._config.max_decode_length
        return len(text) >= longest and max(map(len, text.split("\n"))) >= longest

    def _fix_lines(self, data: bytes, screen: _Screen) -> str:
        pieces = []
        position = 0
        while position < len(data) and (match := screen.needs_work.search(data, position)):
            line_start = max(position, data.rfind(b"\n", position, match.start()) + 1)
            line_break = data.find(b"\n", match.start())
            line_end = len(data) if line_break < 0 else line_break + 1
            pieces.append(self._fix_quiet_lines(data[position:line_start].decode(), screen))
            pieces.append(self._fix_line(data[line_start:line_end].decode(), screen))
            position = line_end
        pieces.append(self._fix_quiet_lines(data[position:].decode(), screen))
        return "".join(pieces)

    def _fix_quiet_lines(self, text: str, screen: _Screen) -> str:
        """Fixes lines that passed the screen. Straightening a quote cannot give ftfy anything more to do."""
        if self._is_normal(text):
            return self._uncurl(text)
        pieces = []
        for line in re.findall("[^\n]*\n|[^\n]+", text):
            if self._is_normal(line):
                pieces.append(self._uncurl(line))
            else:
                pieces.append(self._fix_line(line, screen))
        return "".join(pieces)

    def _fix_line(self, line: str, screen: _Screen) -> str:
        while (fixed := self._one_round(line, screen)) != line:
            line = fixed
        return line

    def _one_round(self, line: str, screen: _Screen) -> str:
        """Does what one round of ftfy's fixers does. Only mojibake needs the slow ones."""
        if screen.decodes_entities:
            line = fixes.unescape_html(line)
        if not line.isascii() and self._mojibake.search(line.encode()):
            line = ftfy.fix_encoding(line)
            line = fixes.fix_c1_controls(line)  # each is a sign of mojibake
            line = fixes.fix_surrogates(line)  # only `fix_encoding` can have made any
        line = line.replace("\r\n", "\n")
        line = self._replaced.sub(lambda match: self._replacements[match[0]], line)
        line = self._uncurl(line)
        line = fixes.remove_terminal_escapes(line)
        line = self._removed.sub("", line)
        if self._normal_form:
            line = unicodedata.normalize(self._normal_form, line)
        return line

    def _is_normal(self, text: str) -> bool:
        return not self._normal_form or unicodedata.is_normalized(self._normal_form, text)

    def _uncurl(self, text: str) -> str:
        if not text.isascii():
            for curly, straight in self._straight_quotes.items():
                if curly in text:
                    text = text.replace(curly, straight)
        return text


def _non_ascii_context(data: bytearray) -> bytes:
    """The blocks of `data` that hold a control character or anything beyond ASCII, and the blocks beside those."""
    blocks = np.frombuffer(data, _BLOCK, len(data) // _BLOCK.itemsize)  # at most the last line break is left out
    codes = blocks.view(np.int8)  # signed, so that all beyond ASCII is below the space
    is_unusual = codes < ord(" ")
    is_unusual &= codes != ord("\n")
    if _DELETE in data:
        is_unusual |= codes == _DELETE
    has_unusual = is_unusual.view(_BLOCK) != 0
    kept = has_unusual.copy()
    kept[1:] |= has_unusual[:-1]
    kept[:-1] |= has_unusual[1:]
    return blocks[kept].tobytes()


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
    return quotes


def _replacement_for(character: str) -> str:
    text = fixes.fix_latin_ligatures(character)
    text = fixes.fix_character_width(text)
    text = fixes.uncurl_quotes(text)
    return fixes.fix_line_breaks(text)


def _mojibake_pattern() -> str:
    """Rewrites ftfy's verbose badness pattern for RE2, whose \\s and \\w are ASCII. It may match more, never less."""
    rewritten = {
        r"\s": _any_of(filter(str.isspace, map(chr, range(0x3001)))),
        r"\w": rf"[0-9A-Za-z_\x{{aa}}-\x{{{sys.maxunicode:x}}}]",
    }
    # Each piece is a character class, a comment, one of those two escapes, or any other visible character.
    pieces = re.findall(r"\[[^\]]*\]|#[^\n]*|\\[sw]|\S", badness.BADNESS_RE.pattern)
    return "".join(rewritten.get(piece, piece) for piece in pieces if not piece.startswith("#"))


def _any_of(characters: Iterable[str]) -> str:
    """A pattern for `re` or RE2. No character may have a meaning of its own between brackets."""
    return f"[{''.join(characters)}]"


def _compile(pattern: str) -> Any:
    options = re2.Options()
    options.max_mem = 32 << 20  # short of memory, RE2 leaves its DFA for a far slower engine
    return re2.compile(f"(?m){pattern}".encode(), options)
