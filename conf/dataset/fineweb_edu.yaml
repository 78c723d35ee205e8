# @package _global_
# FineWeb-Edu's Parquet files: the full set or one sample. Beside data/, sample/ is left out.
input: ${data_root}/fineweb_edu/**/*.parquet
download_from: https://huggingface.co/datasets/HuggingFaceFW/fineweb-edu
