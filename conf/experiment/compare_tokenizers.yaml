# @package _global_
#   python scripts/preprocess_pile.py experiment=compare_tokenizers -m
#   python scripts/report_tokens.py input=outputs/preprocess_pile
# The Pile's first file under three tokenizers, then side by side. input=... compares them on other text.
defaults:
  - override /dataset: pile

input: ${data_root}/pile/train/00.jsonl.zst

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      tokenizer: gpt2,neox,smollm2
