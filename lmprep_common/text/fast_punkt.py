"""Finds the sentences that NLTK's Punkt finds, and asks it only about the pairs of words that leave a doubt.

Punkt takes each `.`, `?` or `!` with the word before it and the one after, which is called its context. A sentence ends
there if any token of the context but the last ends one, and that depends only on the token and its successor. All this
rests on Punkt's inner workings, so it is used only with the versions in versions.py.
"""

import functools
import itertools
import re
import string
from collections.abc import Iterator
from typing import Any

_MOST_CACHED = 1 << 16
_LONGEST_CACHED_CONTEXT = 80
# A word of plain letters, a sentence's end, and the start of one more token.
_PLAIN_CONTEXT = re.compile(r"""([A-Za-z]{2,})[.?!](?:[ \n]+[!-\-/-~]|["')])""")
# The commonest end of a sentence, with the gap after it. A quotation may end before the gap, and one start after it.
_PLAIN_GAP = re.compile(r'(?P<ending>\.(?<=[a-z][a-z]\.)["”]?)[ \n]+(?=["“]?[A-Za-z])')


class FastPunkt:
    """`punkt` is NLTK's PunktTokenizer. `drops_gaps` says that it leaves out the whitespace between sentences."""

    def __init__(self, punkt: Any, drops_gaps: bool) -> None:
        self._drops_gaps = drops_gaps
        self._punkt = punkt
        self._candidates = _untimed(punkt._lang_vars.period_context_re())
        self._closing_marks = _untimed(punkt._lang_vars.re_boundary_realignment)
        self._tokens = _untimed(punkt._lang_vars._word_tokenizer_re())
        self._token_class = _untimed_token_class(punkt._Token)
        # After any other word of two or more letters, a period ends a sentence whatever follows.
        self._doubtful_words = punkt._params.abbrev_types | {first for first, _ in punkt._params.collocations}
        self._cached_verdict = functools.lru_cache(_MOST_CACHED)(self._verdict_by_tokens)

    def sentences(self, text: str) -> list[str]:
        """Cuts the text wherever a sentence surely ends. Most parts are then one sentence, and need no closer look."""
        if not self._drops_gaps:
            return self._sentences_by_candidates(text)
        sentences = []
        start = 0
        next_start = 0
        for gap in _PLAIN_GAP.finditer(text):
            word = text[next_start : gap.start()].rpartition(" ")[2]
            period, next_start = gap.span()
            if not word.isalpha() or word.lower() in self._doubtful_words:
                continue
            part = text[start:period]
            if "." in part or "?" in part or "!" in part:
                sentences += self._sentences_by_candidates(part + gap["ending"])
            else:
                sentences.append(part + gap["ending"])
            start = next_start
        return sentences + self._sentences_by_candidates(text[start:])

    def _sentences_by_candidates(self, text: str) -> list[str]:
        return [text[start:end] for start, end in self._spans(text)]

    def _spans(self, text: str) -> list[tuple[int, int]]:
        """The start and end of each sentence."""
        starts = [0]
        ends = []
        for candidate in self._sentence_ends(text):
            ends.append(candidate.end())
            starts.append(candidate.start("next_tok") if candidate["next_tok"] else candidate.end())
        ends.append(len(text.rstrip()))

        # Quotes and brackets that would start a sentence close the one before it.
        spans = []
        start = 0
        for end, next_start, next_end in zip(ends, starts[1:], ends[1:], strict=False):
            closing = None
            if not text[next_start : next_start + 1].isalnum():
                closing = self._closing_marks.match(text[next_start:next_end])
            if closing:
                spans.append((start, next_start + len(closing[0].rstrip())))
                start = next_start + closing.end()
                continue
            if start < end:
                spans.append((start, end))
            start = next_start
        if start < ends[-1]:
            spans.append((start, ends[-1]))
        return spans

    def _sentence_ends(self, text: str) -> Iterator[re.Match[str]]:
        """Of several candidates within one word, as in "what?!", only the last counts."""
        held = None
        held_at = 0
        word_start = 0
        for candidate in self._candidates.finditer(text):
            at = candidate.start()
            space = _last_space(text, held_at + 1, at)
            is_in_new_word = space >= 0 or word_start == held_at
            if held and is_in_new_word and self._ends_sentence(text[word_start : held.end("after_tok")]):
                yield held
            if space >= 0:
                word_start = space + 1
            held = candidate
            held_at = at
        if held and self._ends_sentence(text[word_start : held.end("after_tok")]):
            yield held

    def _ends_sentence(self, context: str) -> bool:
        plain = _PLAIN_CONTEXT.match(context)
        if plain and plain[1].lower() not in self._doubtful_words:
            return True
        if len(context) > _LONGEST_CACHED_CONTEXT:
            return self._verdict_by_tokens(context)
        return self._cached_verdict(context)

    def _verdict_by_tokens(self, context: str) -> bool:
        tokens = []
        for line in context.split("\n"):
            if line.strip():
                tokens += self._tokens.findall(line)
        for token, successor in itertools.pairwise(tokens):
            if token in ("?", "!"):
                return True
            if token.endswith("."):
                pair = map(self._token_class, (token, successor))
                if next(self._punkt._annotate_tokens(pair)).sentbreak:
                    return True
        return False


def _untimed(pattern: Any) -> Any:
    """NLTK runs its patterns under a time limit, which reads the clock at every match and costs more than they do."""
    return getattr(pattern, "_rx", pattern)


def _untimed_token_class(token_class: type) -> type:
    patterns = {name: _untimed(value) for name, value in vars(token_class).items() if name.startswith("_RE_")}
    return type("UntimedToken", (token_class,), patterns | {"__slots__": ()})


def _last_space(text: str, start: int, end: int) -> int:
    """The place of the last ASCII whitespace in `text[start:end]`, or -1."""
    space = text.rfind(" ", start, end)
    if space >= 0 and text[space + 1 : end].isprintable():
        return space
    return max(text.rfind(character, max(space, start), end) for character in string.whitespace)
