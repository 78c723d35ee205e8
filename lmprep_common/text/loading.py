"""Makes a `Tokenizer` from the settings, or from a file's content."""

import codecs
import re
from dataclasses import replace

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.hugging_face import HuggingFaceTokenizer
from lmprep_common.text.tekken import TEKKEN_MARKERS, is_tekken, tekken_as_tokenizer_json
from lmprep_common.text.tokenizer import LoadOptions, Tokenizer
from lmprep_common.text.tokenizer_files import TokenizerFile, locate

_STARTS_AS_JSON = re.compile(rb'\s*\{\s*"')
_STARTS_AS_TIKTOKEN = re.compile(rb"[A-Za-z0-9+/]+=* 0\r?\n")  # a token in base64, and its rank


def load_tokenizer(
    settings: TokenizerSettings,
    special_tokens: str | None = None,
    engine: str = "auto",
    need_pad: bool = False,
    add_bos_token: bool | None = None,
) -> Tokenizer:
    """Finds and opens the tokenizer that the settings name.

    `special_tokens`, `engine` and `add_bos_token` are the keys of those names. With `need_pad`, a tokenizer that has no
    pad id gains one, after its largest id. If `special_tokens` is None, the tokenizer's own library decides:
    `tokenizers` matches them, and `sentencepiece` does not.
    """
    return open_tokenizer(locate(settings), settings, special_tokens, engine, need_pad, add_bos_token)


def open_tokenizer(
    file: TokenizerFile,
    settings: TokenizerSettings,
    special_tokens: str | None = None,
    engine: str = "auto",
    need_pad: bool = False,
    add_bos_token: bool | None = None,
) -> Tokenizer:
    """Opens a file that is already at hand. The other arguments are as for `load_tokenizer`."""
    _refuse_other_formats(file)
    is_json = _STARTS_AS_JSON.match(file.content.removeprefix(codecs.BOM_UTF8))
    if is_json and is_tekken(file.content):
        file = replace(file, content=tekken_as_tokenizer_json(file.content, file.name), markers=TEKKEN_MARKERS)
    if special_tokens is None:
        special_tokens = "match" if is_json else "text"
    options = LoadOptions(
        special_tokens=special_tokens, add_bos_token=add_bos_token, use_fast_paths=engine == "auto", need_pad=need_pad
    )
    tokenizer: Tokenizer
    if is_json:
        tokenizer = HuggingFaceTokenizer(file, settings, options)
    else:
        from lmprep_common.text.sentence_piece import SentencePieceTokenizer  # on use, for start-up time

        tokenizer = SentencePieceTokenizer(file, settings, options)
    tokenizer.chosen_eos_id()  # a wrong one is refused even by a job that would not use it
    return tokenizer


def _refuse_other_formats(file: TokenizerFile) -> None:
    if file.content.startswith(b"version https://git-lfs"):
        raise UserError(f"{file.name} is a Git LFS pointer, not the tokenizer. Run `git lfs pull` in its repository.")
    if _STARTS_AS_TIKTOKEN.match(file.content):
        raise UserError(
            f"{file.name} is a tiktoken file, as Llama 3's tokenizer.model is: it has neither the special tokens nor "
            "the rule that splits text. Set tokenizer.path to the model's tokenizer.json, or to its Hub id."
        )
