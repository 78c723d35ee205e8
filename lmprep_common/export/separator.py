"""Chooses the id that an export puts between documents, and pads rows with."""

from collections.abc import Sequence

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.inputs import ExportInput, tokenizer_source
from lmprep_common.formats.format import Format, Separator
from lmprep_common.messages import some_of, warn
from lmprep_common.tokens.rows import windows
from lmprep_common.tokens.token_set import TokenSet


def separator_of(inputs: Sequence[ExportInput], format: Format) -> int | None:
    """The EOS of the plain text among the inputs, or else that of the tokenizer. None if neither is known.

    Where the trainer cuts documents at the separator, it is never by default an id that stands inside a conversation.
    """
    token_sets = [each.token_set for each in inputs]
    plain = [token_set for token_set in token_sets if token_set.tokenizer_facts and not token_set.is_chat.all()]
    leader = plain[0] if plain else tokenizer_source(inputs) or token_sets[0]
    chats = [token_set for token_set in token_sets if token_set.is_chat.any()]
    if format.separator is not Separator.REQUIRED or not format.mask_bytes or not chats:
        return leader.eos_id

    tokenizer = chats[0].tokenizer
    assert tokenizer
    markers = leader.markers_with_eos_last
    is_fixed = bool(markers and markers.after)  # the documents end in it already
    chosen = chats[0].chosen_eos_id
    if is_fixed:
        candidates = [leader.eos_id]
    elif chosen is not None:
        candidates = [chosen]
    else:
        candidates = [leader.eos_id, *tokenizer.end_of_text_ids()]
    is_inside = _ids_inside_conversations(chats, tokenizer.max_id)
    for candidate in candidates:
        if candidate is not None and not is_inside[candidate]:
            return candidate
    usual = candidates[0]
    if usual is None:
        return None
    problem = (
        f"format={format.name} would end documents with {tokenizer.id_to_token(usual)}, which also stands inside "
        "conversations, so a trainer that cuts there would part replies from their questions."
    )
    if chosen == usual:
        warn(problem)
        return usual
    unused = [
        f"{token.content} ({number})"
        for number, token in tokenizer.added_tokens.items()
        if token.special and not is_inside[number]
    ]
    way_out = f"Prepare {leader.path} with" if is_fixed else "Give"
    raise UserError(
        f"{problem} {way_out} a tokenizer.eos_id that no conversation holds. Such special tokens: "
        f"{some_of(unused) or 'none'}. For a trainer that does not cut, tokenizer.eos_id={usual} keeps this one."
    )


def _ids_inside_conversations(token_sets: Sequence[TokenSet], max_id: int) -> np.ndarray:
    """For each id, whether it stands in any conversation before that one's last token."""
    is_inside = np.zeros(max_id + 1, bool)
    for token_set in token_sets:
        for rows, ids, ends in windows(token_set.rows(), token_set.tokens):
            is_wanted = np.repeat(token_set.is_chat[rows["source"]], rows["length"])
            is_wanted[ends[rows["length"] > 0] - 1] = False
            is_inside[ids[is_wanted].clip(0, max_id)] = True  # a damaged id is refused later, by its checksum
    return is_inside
