"""Makes a `Tokenizer` from the settings, or from a file's content."""

from lmprep_common.text.tokenizer import load_tokenizer, open_tokenizer  # noqa: F401  # REMOVE
