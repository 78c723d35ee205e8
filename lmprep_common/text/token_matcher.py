"""Finds the spellings of given tokens in text."""

from lmprep_common.text.fast_bpe import TokenMatcher  # noqa: F401  # REMOVE
