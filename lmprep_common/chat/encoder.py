"""Turns a batch of records into ids and a loss mask, and counts what it met."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import orjson

from lmprep_common import UserError
from lmprep_common.chat import BadConversation
from lmprep_common.chat.advice import how_to_read
from lmprep_common.chat.conversation import Conversation
from lmprep_common.chat.masks import TokenLocator, mask_of
from lmprep_common.chat.records import NO_LAYOUT, RecordReader, record_in
from lmprep_common.chat.replies import Rendered, Renderer
from lmprep_common.reading.docs import Docs, Drop
from lmprep_common.reading.fields import value_at
from lmprep_common.text.hugging_face import HuggingFaceTokenizer
from lmprep_common.text.token_matcher import TokenMatcher

ConversationFilter = Callable[[Conversation], Drop | None]

_NOTHING_TO_TRAIN_ON = "nothing to train on"
_LOST_REASONING = "earlier replies written without their reasoning"
_NO_OFFSETS = "the tokenizer rewrites the text, and gives no offsets. Try `pip install 'tokenizers<1'`"


class _Item(NamedTuple):
    """All that is needed of a conversation once it has been rendered."""

    layout: str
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
        docs.counts["special_tokens_in_text"] += sum(item.special_tokens for item in written)
        docs.counts[_LOST_REASONING] += sum(item.rendered.lost_reasoning for item in written)
        return docs

    def _render(self, text: str, counts: Counter[str]) -> _Item | Drop:
        record = record_in(text)
        for key in self.reader.prompt_keys:
            counts[f"prompt column: {key}"] += value_at(record, key) is not None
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
            special_tokens = self._specials.count(conversation.prose())
            if conversation.tools:
                special_tokens += self._specials.count(orjson.dumps(conversation.tools))
            return _Item(
                layout=conversation.layout,
                roles=[message.role for message in conversation.messages],
                rendered=rendered,
                content_hash=conversation.content_hash(),
                special_tokens=special_tokens,
            )
        except (orjson.JSONEncodeError, RecursionError):
            raise BadConversation("bad message", "its JSON is nested too deeply") from None

    def _tokenize(self, docs: Docs, items: list[_Item]) -> Docs:
        texts = [item.rendered.text for item in items]
        ids, lengths = self.tokenizer.encode_batch(texts)
        places = _Places(items)
        found = self._locator.locate(texts, places.by_text, ids, lengths)
        mask = mask_of(found.ended[places.span_starts], found.started[places.span_ends], len(ids))
        roles = places.role_of_each_token(found.ended, lengths)

        limit = self.max_length or len(ids)
        is_too_long = lengths > limit
        if is_too_long.any():
            is_kept = np.arange(len(ids)) - np.repeat(lengths.cumsum() - lengths, lengths) < limit
            ids = ids[is_kept]
            mask = mask[is_kept]
            roles = roles[is_kept]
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
        of_written = np.repeat(is_written, lengths)
        _count_by_role(docs.counts, roles[of_written], mask[of_written], list(places.role_numbers))
        return docs


class _Places:
    """The places in a batch's texts whose tokens are wanted: where spans start and end, and where turns start."""

    def __init__(self, items: list[_Item]) -> None:
        self.by_text: list[list[int]] = []
        # What stands before the first turn, such as a template's own system prompt, counts as "system".
        self.role_numbers = {"system": 0}
        # These three count among all places of the batch.
        self.span_starts: list[int] = []
        self.span_ends: list[int] = []
        self._turn_starts: list[int] = []
        self._turn_roles: list[int] = []
        count = 0
        for item in items:
            spans = item.rendered.spans
            own = [start for start, _ in spans] + [end for _, end in spans] + [0] + item.rendered.starts
            self.by_text.append(own)
            self.span_starts += range(count, count + len(spans))
            self.span_ends += range(count + len(spans), count + 2 * len(spans))
            self._turn_starts += range(count + 2 * len(spans), count + len(own))
            count += len(own)
            self._turn_roles.append(0)
            for role in item.roles:
                self._turn_roles.append(self.role_numbers.setdefault(role, len(self.role_numbers)))

    def role_of_each_token(self, token_places: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Returns numbers of `role_numbers`. `token_places` has the place among the tokens of each place here."""
        firsts = np.maximum.accumulate(token_places[self._turn_starts])
        firsts[:1] = 0
        return np.repeat(np.array(self._turn_roles, np.int16), np.diff(firsts, append=lengths.sum()))


def _count_by_role(counts: Counter[str], roles: np.ndarray, mask: np.ndarray, names: list[str]) -> None:
    table = np.bincount(2 * roles + mask, minlength=2 * len(names)).reshape(-1, 2)
    for name, (untrained, trained) in zip(names, table.tolist(), strict=True):
        counts[f"trained tokens: {name}"] += trained
        counts[f"untrained tokens: {name}"] += untrained
