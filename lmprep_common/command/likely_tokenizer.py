"""Has a second core load the tokenizer while Hydra is imported and composes the config.

Which tokenizer the job uses is known only afterwards, so it is guessed from the command line. A wrong guess costs a
little time and nothing else: what was loaded is used only for a file with the very same bytes.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lmprep_common import CONF_DIR
from lmprep_common.keys import rules_of
from lmprep_common.settings import TokenizingSettings
from lmprep_common.text.library import CAN_PRELOAD, preload_library
from lmprep_common.text.tokenizer_files import json_at_hand

_KEYS_THAT_SPOIL_THE_GUESS = {"experiment", "tokenizer.vocab_file"}


def preload_likely_tokenizer(settings_class: type, words: Sequence[str]) -> None:
    if not CAN_PRELOAD or not issubclass(settings_class, TokenizingSettings):
        return
    given = {}
    for word in words:
        key, _, value = word.partition("=")
        if key.startswith("-") or key in _KEYS_THAT_SPOIL_THE_GUESS:  # A flag may name a tokenizer, or run no job.
            return
        given[key] = value
    with suppress(Exception):  # The job itself reports whatever is wrong with these keys and files.
        preset = given.get("tokenizer") or rules_of(settings_class, "tokenizer").preset
        file = json_at_hand(given.get("tokenizer.path") or _path_in_preset(preset))
        if file:
            preload_library(file.read_bytes())


def _path_in_preset(preset: str | None) -> Any:
    from omegaconf import OmegaConf  # on use, so that a tokenizer.path need not wait for it

    return OmegaConf.select(OmegaConf.load(CONF_DIR / "tokenizer" / f"{preset}.yaml"), "path")
