# @package _global_
# OpenWebText: a folder of .xz shards, or of the archives that hold them.
input: ${data_root}/openwebtext
download_from: https://skylion007.github.io/OpenWebTextCorpus
