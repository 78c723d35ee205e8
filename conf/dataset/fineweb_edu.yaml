# @package _global_
# FineWeb-Edu's Parquet files. Keep one subset there: its samples repeat documents of the full set.
input: ${data_root}/fineweb_edu/**/*.parquet
download_from: https://huggingface.co/datasets/HuggingFaceFW/fineweb-edu
