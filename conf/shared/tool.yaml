# @package _global_
# The keys of every script that reads finished tokens.
input: ???  # An output's folder, a token file or prefix, a glob, or [a,list,of,them].
tokenizer:
  path: null  # For other tools' files: their tokenizer. Our outputs carry their own.
  revision: null  # For a Hub id: a commit, tag or branch; null for the cached or latest main.
  vocab_file: null  # GPT-2's vocab.json or BERT's vocab.txt; wins over path.
  merge_file: null  # GPT-2's merges.txt.
  lowercase: null  # For BERT's vocab.txt; null lower-cases if the vocabulary has no capitals.
  eos_id: null  # For other tools' files: the id that ends a document. It needs no tokenizer.
  eos_token: null  # The same, by its text.

hydra:  # a look at an output leaves no log folder behind
  run:
    dir: .
  output_subdir: null
  job_logging:
    handlers:
      file: {delay: true}
    root:
      handlers: [console]
