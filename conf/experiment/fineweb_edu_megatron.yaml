# @package _global_
#   python scripts/prepare_megatron.py experiment=fineweb_edu_megatron cluster=slurm -m
# FineWeb-Edu's Parquet files to one .bin and .idx pair for Megatron-LM's GPT training.
defaults:
  - override /dataset: fineweb_edu
  - override /tokenizer: gpt2

prefix: fineweb_edu
world_size: 64
