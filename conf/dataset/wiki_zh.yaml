# @package _global_
# CLUE's Chinese Wikipedia, unzipped: wiki_zh/AA/wiki_00 and so on.
input: ${data_root}/wiki_zh
download_from: https://github.com/brightmart/nlp_chinese_corpus (wiki2019zh)
