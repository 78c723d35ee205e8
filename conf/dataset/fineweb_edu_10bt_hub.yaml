# @package _global_
# FineWeb-Edu's sample of 10 billion tokens, read from the Hub.
input: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet
