# @package _global_
# OpenWebText: a folder of the Hub's Parquet files, of .xz shards, or of the archives that hold them.
input: ${data_root}/openwebtext
download_from: https://huggingface.co/datasets/Skylion007/openwebtext
