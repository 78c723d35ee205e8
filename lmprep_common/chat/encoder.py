"""Turns a batch of records into ids and a loss mask, and counts what it met."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import orjson

from lmprep_common import UserError
from lmprep_common.chat import BadConversation, unknown_fields
from lmprep_common.chat.advice import how_to_read
from lmprep_common.chat.conversation import END_OF_THINK, THINK, Conversation, Message
from lmprep_common.chat.masks import TokenLocator, mask_of
from lmprep_common.chat.records import NO_LAYOUT, RecordReader, record_in
from lmprep_common.chat.replies import Rendered, Renderer
from lmprep_common.messages import printable
from lmprep_common.reading.docs import Docs, Drop
from lmprep_common.reading.fields import value_at
from lmprep_common.text.hugging_face import HuggingFaceTokenizer
from lmprep_common.text.token_matcher import TokenMatcher

ConversationFilter = Callable[[Conversation], Drop | None]

_NOTHING_TO_TRAIN_ON = "nothing to train on"
_LOST_REASONING = "earlier replies written without their reasoning"
_MOST_COLUMNS_LISTED = 30
_NO_OFFSETS = "the tokenizer rewrites the text, and gives no offsets. Try `pip install 'tokenizers<1'`"


def prompt_column_count(key: str) -> str:
    """The name under which the summary counts the records that have this column of the prompt."""
    return f"prompt column: {key}"


class _Item(NamedTuple):
    """All that is needed of a conversation once it has been rendered."""

    layout: str
    columns: tuple[str, ...]  # of its record, that were read
    guessed_pair: tuple[str, ...]
    roles: list[str]  # of its messages
    rendered: Rendered
    content_hash: int
    special_tokens: int  # how many its own words spell


@dataclass(kw_only=True)
class ChatEncoder:
    """The function of the step `lm.chat`."""

    tokenizer: HuggingFaceTokenizer
    reader: RecordReader
    renderers: dict[str, Renderer]  # "default", and perhaps "tool_use"
    max_length: int | None
    drops_too_long: bool
    refuses_turn_tokens: bool
    filter_by: ConversationFilter | None

    def __post_init__(self) -> None:
        specials = [token.content for token in self.tokenizer.added_tokens.values() if token.special]
        self._specials = TokenMatcher(specials)
        self._locator = TokenLocator(self.tokenizer)

    def __call__(self, docs: Docs) -> Docs:
        items: dict[int, _Item] = {}  # by the document's number
        bad: dict[str, dict[int, str]] = defaultdict(dict)
        dropped: dict[str, list[int]] = defaultdict(list)
        for number, text in zip(docs.numbers.tolist(), docs.texts, strict=True):
            try:
                result = self._render(text, docs.counts)
                if isinstance(result, _Item) and result.guessed_pair:
                    unknown_fields.require_none_in_columns(
                        docs.records[number], self.reader.known_keys, result.guessed_pair, result.rendered.text
                    )
            except BadConversation as error:
                bad[error.reason][number] = error.detail
                if error.reason == NO_LAYOUT:
                    bad[error.reason][number] += f". {how_to_read(docs.records[number] or record_in(text))}"
                continue
            if isinstance(result, Drop):
                dropped[result.reason].append(number)
            else:
                items[number] = result
        for reason, details in bad.items():
            docs = docs.reject(np.isin(docs.numbers, list(details)), reason, list(details.values()))
        for reason, numbers in dropped.items():
            docs = docs.drop(np.isin(docs.numbers, numbers), reason)

        docs.content_hashes = np.zeros(len(docs.records), np.uint64)
        docs.content_hashes[docs.numbers] = np.array([item.content_hash for item in items.values()], np.uint64)
        docs = self._tokenize(docs, list(items.values()))
        written = [items[number] for number in docs.numbers.tolist()]
        docs.counts.update(f"layout: {item.layout}" for item in written)
        _count_ignored_columns(docs, written)
        docs.totals.special_tokens_in_text += sum(item.special_tokens for item in written)
        docs.counts[_LOST_REASONING] += sum(item.rendered.lost_reasoning for item in written)
        return docs

    def _render(self, text: str, counts: Counter[str]) -> _Item | Drop:
        record = record_in(text)
        for key in self.reader.prompt_keys:
            counts[prompt_column_count(key)] += value_at(record, key) is not None
        conversation = self.reader.read(record)
        if isinstance(conversation, Drop):
            return conversation
        verdict = self.filter_by(conversation) if self.filter_by else None
        if isinstance(verdict, Drop):
            return verdict
        if verdict is not None:
            raise UserError(f"The script's filter_by returned {verdict!r:.40}, not None or Drop('a reason').")

        renderer = self.renderers["default"]
        if conversation.tools:
            renderer = self.renderers.get("tool_use", renderer)
        try:
            rendered = renderer.render(conversation)
            if rendered is None:
                return Drop(_NOTHING_TO_TRAIN_ON)
            unknown_fields.require_none_in_messages(conversation, renderer.template.source, self.reader.ignored_keys)
            special_tokens = self._specials.count(conversation.prose())
            if conversation.tools:
                special_tokens += self._specials.count(orjson.dumps(conversation.tools))
            if special_tokens and self.refuses_turn_tokens:
                self._refuse_turn_tokens(conversation)
            return _Item(
                layout=conversation.layout,
                columns=conversation.columns,
                guessed_pair=conversation.guessed_pair,
                roles=[message.role for message in conversation.messages],
                rendered=rendered,
                content_hash=conversation.content_hash(),
                special_tokens=special_tokens,
            )
        except (orjson.JSONEncodeError, RecursionError):
            raise BadConversation("bad message", "its JSON is nested too deeply") from None

    def _refuse_turn_tokens(self, conversation: Conversation) -> None:
        words = conversation.prose() + orjson.dumps(conversation.tools).decode()
        for token in self._specials.pattern.findall(words):
            if token in self._turn_tokens:
                raise BadConversation(
                    "spells a turn's token",
                    f"it holds the text {token}, which would become the token that starts or ends a turn. Take it out "
                    "in process_document, or set special_tokens=match if it is meant",
                )

    @functools.cached_property
    def _turn_tokens(self) -> set[str | None]:
        """The special tokens that end a text, and those that the template writes around plain messages."""
        tokens = {self.tokenizer.id_to_token(token_id) for token_id in self.tokenizer.end_of_text_ids()}
        exchange = [Message("user", "a"), Message("assistant", "b")]
        for messages in (exchange, [Message("system", "c"), *exchange]):
            with contextlib.suppress(BadConversation):  # some templates need a system message, and some take none
                rendered = self.renderers["default"].render(Conversation(messages=messages))
                tokens.update(self._specials.pattern.findall(rendered.text if rendered else ""))
        return tokens - {THINK, END_OF_THINK}

    def _tokenize(self, docs: Docs, items: list[_Item]) -> Docs:
        texts = [item.rendered.text for item in items]
        ids, lengths = self.tokenizer.encode_batch(texts)
        places = _Places(items)
        found = self._locator.locate(texts, places.by_text, ids, lengths)
        mask = mask_of(found.ended[places.span_starts], found.started[places.span_ends], len(ids))
        turn_bounds = places.turn_bounds(found.ended, len(ids))

        limit = self.max_length or len(ids)
        is_too_long = lengths > limit
        if is_too_long.any():
            is_kept = np.arange(len(ids)) - np.repeat(lengths.cumsum() - lengths, lengths) < limit
            ids = ids[is_kept]
            mask = mask[is_kept]
            turn_bounds = np.append(0, is_kept.cumsum())[turn_bounds]
            lengths = lengths.clip(max=limit)
        trained_before = np.append(0, mask.cumsum(dtype=np.int64))
        is_untrained = np.diff(trained_before[np.append(0, lengths.cumsum())]) == 0

        docs.ids = ids
        docs.lengths = lengths
        docs.mask = mask
        numbers = docs.numbers
        docs = docs.reject(np.isin(numbers, numbers[found.unplaced]), "no mask", [_NO_OFFSETS] * len(found.unplaced))
        if self.drops_too_long:
            docs = docs.drop(np.isin(docs.numbers, numbers[is_too_long]), "too long")
        docs = docs.drop(np.isin(docs.numbers, numbers[is_untrained]), _NOTHING_TO_TRAIN_ON)

        is_written = np.isin(numbers, docs.numbers)
        docs.counts["truncated"] += int(np.count_nonzero(is_too_long & is_written))
        trained = np.diff(trained_before[turn_bounds])
        untrained = np.diff(turn_bounds) - trained
        is_turn_written = np.repeat(is_written, [1 + len(item.roles) for item in items])
        for role, number in places.role_numbers.items():
            is_counted = is_turn_written & (places.turn_roles == number)
            docs.counts[f"trained tokens: {role}"] += int(trained[is_counted].sum())
            docs.counts[f"untrained tokens: {role}"] += int(untrained[is_counted].sum())
        return docs


def _count_ignored_columns(docs: Docs, written: list[_Item]) -> None:
    shapes = Counter((tuple(fields), item.columns) for fields, item in zip(docs.fields, written, strict=True))
    for (names, columns), count in shapes.items():
        read = {*columns, *(path.partition(".")[0] for path in columns)}
        for name in names[:_MOST_COLUMNS_LISTED]:
            if name not in read:
                docs.counts[f"ignored column: {printable(name[:40])}"] += count


class _Places:
    """The places in a batch's texts whose tokens are wanted: where spans start and end, and where turns start."""

    def __init__(self, items: list[_Item]) -> None:
        # Each text has the start and end of each span, then 0, then the start of each turn. What stands between the
        # last two, such as a template's own system prompt, counts as a turn of "system".
        self.by_text = [[*chain.from_iterable(item.rendered.spans), 0, *item.rendered.starts] for item in items]
        roles = [role for item in items for role in ("system", *item.roles)]
        self.role_numbers = {role: number for number, role in enumerate(dict.fromkeys(["system", *roles]))}
        self.turn_roles = np.array([self.role_numbers[role] for role in roles])
        sizes = np.array([(2 * len(item.rendered.spans), 1 + len(item.roles)) for item in items], np.int64)
        is_of_span = np.repeat(np.tile([True, False], len(items)), sizes.ravel())
        # These three count among all places of the batch.
        self.span_starts = np.flatnonzero(is_of_span)[::2]
        self.span_ends = self.span_starts + 1
        self._turn_starts = np.flatnonzero(~is_of_span)

    def turn_bounds(self, token_places: np.ndarray, token_count: int) -> np.ndarray:
        """The first token of each turn, and the end of the last. `token_places` has the token at each place here."""
        firsts = np.maximum.accumulate(token_places[self._turn_starts])
        firsts[:1] = 0
        return np.append(firsts, token_count)
