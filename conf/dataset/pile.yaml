# @package _global_
# The Pile's training set: 30 .jsonl.zst files, already shuffled.
input: ${data_root}/pile/train
ftfy: true
normalizer: NFC
download_from: https://huggingface.co/datasets/monology/pile-uncopyrighted (the Pile less its copyrighted parts)
