defaults:
  - schema
  - shared/logging
  - shared/tool
  - _self_
  - tokenizer: null

output_file: report.html  # The page to write.
samples: 300  # How many documents of each output are decoded, to measure bytes a token.
count: 3  # How many of those are shown.
random_seed: 0  # Seeds the choice of documents.
