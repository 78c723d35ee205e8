"""Warns of what may surprise about a tokenizer."""

import os
import unicodedata

from lmprep_common import UserError
from lmprep_common.messages import warn
from lmprep_common.storage.manifest import MarkerIds
from lmprep_common.text.tokenizer import Tokenizer

_ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<end_of_turn>", "<|end|>", "<|return|>")
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
_TEXTS_TRIED = 20
_CHARACTERS_TRIED = 2000


def warn_of_surprises(tokenizer: Tokenizer, markers: MarkerIds, sample: list[str]) -> None:
    """Warns of what may surprise in a job that puts `markers` around texts like those in `sample`."""
    _warn_of_missing_bos(tokenizer, markers)
    _warn_of_end_of_turn(tokenizer, markers)
    _warn_of_lost_text(tokenizer, sample)


def _warn_of_missing_bos(tokenizer: Tokenizer, markers: MarkerIds) -> None:
    if markers.before or tokenizer.own_markers.after:
        return
    try:
        adds_bos = tokenizer.adds_bos
    except UserError:  # a configuration that is out of reach must not stop a job that can do without
        return
    if adds_bos:
        warn(
            f"{tokenizer.name} starts every text with its BOS token, which this job leaves out. A model that was "
            "trained with it expects it: add_bos_token=true adds it, in prepare_megatron and pre_tokenize_data."
        )


def _warn_of_end_of_turn(tokenizer: Tokenizer, markers: MarkerIds) -> None:
    ends_of_turn = [token for token in _ENDS_OF_TURN if tokenizer.token_to_id(token) in markers.after]
    if not ends_of_turn or tokenizer.chosen_eos_id() is not None:
        return
    ends_of_text = [token for token in _ENDS_OF_TEXT if tokenizer.token_to_id(token) is not None]
    way_out = "another: set tokenizer.eos_token"
    if ends_of_text:
        way_out = f"{ends_of_text[0]}: set 'tokenizer.eos_token={ends_of_text[0]}'"
    warn(
        f"Documents end with {ends_of_turn[0]}, the EOS of {tokenizer.name}, which ends a chat's turn. "
        f"Pretraining text probably ended with {way_out} to use that."
    )


def _warn_of_lost_text(tokenizer: Tokenizer, sample: list[str]) -> None:
    for whole in sample[:_TEXTS_TRIED]:
        text = whole[:_CHARACTERS_TRIED]
        given = _comparable(text)
        decoded = _comparable(tokenizer.decode(tokenizer.reference_ids(text).tolist()))
        if given == decoded or tokenizer.count_special_tokens([text]).any():
            continue
        same = len(os.path.commonprefix([given, decoded]))  # noqa: RUF071  # these are not paths
        start = max(0, same - 15)
        shown = slice(start, start + 40)
        warn(
            f"{tokenizer.name} loses some of this text: {given[shown]!r} comes back from its tokens "
            f"as {decoded[shown]!r}. If that matters, choose a byte-level tokenizer, such as gpt2."
        )
        return


def _comparable(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()
