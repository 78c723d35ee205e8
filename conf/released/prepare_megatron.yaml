# Defaults for users' copies of release 0.1's prepare_megatron.py. Today's script has its own.
input: ${sample:documents.jsonl}
normalizer: ${if:${ftfy},NFC,null}
prefix: corpus  # Files are named {prefix}_{key}_{document or sentence}.bin and .idx.
json_keys: null  # Several keys, as [text,title]: one pair of files each, from one pass. null uses text_key.
files_filter: null  # A glob for the files inside an input folder, such as **/*.jsonl.gz; null takes all.
append_eod: true  # End each document with the tokenizer's EOS.
split_sentences: false  # One sequence a sentence (NLTK's English Punkt), for BERT and T5.
keep_newlines: false  # With split_sentences, keep the whitespace after each sentence.
dataset_impl: mmap  # mmap, lazy, cached or retmmap. megatron-core reads only mmap.
need_pad_id: false  # Add <pad> if the tokenizer has no pad token. retmmap needs it.
retrieval_db: false  # retmmap: one more chunk of padding after each entry.
chunk_size: 64  # retmmap: tokens in a chunk.
chunk_stride_size: 64  # retmmap: tokens between the starts of chunks; must divide chunk_size.
log_interval: null  # In a log, a progress line once this many more records are done; null for one every 30 seconds.
