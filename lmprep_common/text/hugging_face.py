"""A tokenizer.json as a `Tokenizer`."""

from lmprep_common.text.tokenizer import HuggingFaceTokenizer  # noqa: F401  # REMOVE
