# @package _global_
#   python scripts/pre_tokenize_data.py experiment=wiki_zh
# Chinese Wikipedia to shuffled .npy slices. One machine is enough.
defaults:
  - override /dataset: wiki_zh
  - override /tokenizer: xlmr

prefix: wiki_zh
