# @package _global_
# OpenWebText's Parquet files, read from the Hub.
input: hf://datasets/Skylion007/openwebtext/plain_text/train-*.parquet
