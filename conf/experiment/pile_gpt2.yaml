# @package _global_
#   python scripts/preprocess_pile.py experiment=pile_gpt2 cluster=slurm -m
# The Pile as Cerebras prepares it: ftfy, NFC and GPT-2, with one task for each of its 30 files.
defaults:
  - override /dataset: pile
  - override /tokenizer: gpt2

world_size: 30
