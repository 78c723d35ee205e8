# Defaults for users' copies of release 0.1's pre_tokenize_data.py. Today's script has its own.
tokenizer: xlmr
input: ${sample:wiki}
prefix: corpus  # A folder in gives {prefix}_slice_{n}.npy; one file in gives {prefix}.npy.
add_bos_token: false  # Start each document with the tokenizer's BOS.
add_eos_token: true  # End each document with the tokenizer's EOS.
token_per_file: 1e9  # A slice closes with the document that brings it to this many tokens.
random_seed: 1234  # Seeds the order of the files and of the documents in each slice.
