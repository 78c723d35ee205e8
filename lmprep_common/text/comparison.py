"""Tells whether saved tokenizers are the same one."""

from lmprep_common.text.tokenizer import require_one_tokenizer  # noqa: F401  # REMOVE
