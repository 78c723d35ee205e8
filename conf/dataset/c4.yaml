# @package _global_
# C4's English training shards. The validation shards lie in the same folder.
input: ${data_root}/c4/en/c4-train.*.json.gz
download_from: https://huggingface.co/datasets/allenai/c4
