# @package _global_
# The keys of every script that tokenizes.
input_format: auto  # auto (by file name), jsonl, parquet, lines, blocks (between blank lines) or whole.
text_key: text  # The JSON key or Parquet column that holds the text.
ftfy: false  # Repair the text with ftfy.fix_text.
normalizer: null  # null, NFC or NFKC. It applies without ftfy too.
special_tokens: match  # match: text that spells a special token becomes that token; text: it stays text.
engine: auto  # reference forces plain ftfy and tokenizers. The bytes are the same either way.
tokenizer:
  path: null  # A tokenizer.json, a SentencePiece .model, a folder, or a Hub id with or without a file name.
  revision: null  # For a Hub id: a commit, tag or branch; null for the cached or latest main.
  vocab_file: null  # GPT-2's vocab.json or BERT's vocab.txt; wins over path.
  merge_file: null  # GPT-2's merges.txt.
  lowercase: null  # For BERT's vocab.txt; null lower-cases if the vocabulary has no capitals.
  eos_id: null  # The id that ends a document; wins over eos_token. By default the tokenizer's own.
  eos_token: null  # The same, by its text.
