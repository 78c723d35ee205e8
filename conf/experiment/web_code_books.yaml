# @package _global_
#   python scripts/mix_tokens.py experiment=web_code_books sources.code.weight=10,30 -m
# A billion tokens of three finished outputs. A copy in my/experiment/ is found with --config-dir my.
sources:
  web: {input: "${data_root}/tokens/web", weight: 60}
  code: {input: "${data_root}/tokens/code", weight: 30, max_epochs: 4}
  books: {input: "${data_root}/tokens/books", weight: 10, max_epochs: 2}
total_tokens: 1000000000
val_fraction: 0.001
dedup: true
