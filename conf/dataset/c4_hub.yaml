# @package _global_
# C4's English training shards, read from the Hub.
input: hf://datasets/allenai/c4/en/c4-train.*.json.gz
