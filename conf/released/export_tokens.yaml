# Defaults for users' copies of release 0.1's export_tokens.py. Today's script has its own.
format: ???  # megatron, hdf5, npy, nanogpt or llmc.
output_dir: ???  # By default a folder under outputs/, named after the input and the settings.
overwrite: false  # Replace an export made from other settings or inputs.
prefix: corpus  # Starts the names of megatron, npy and llmc files.
val_fraction: 0.0  # The share of documents to hold out, chosen by the hash of their source text.
shuffle: false  # Shuffle the documents across the whole corpus.
dedup: false  # Keep only the first of the documents that have the same source text.
max_tokens: null  # At most this many tokens, train and val together, in whole documents drawn at random.
random_seed: 1234  # Seeds shuffle and max_tokens, but never the choice of val.
token_per_file: null  # For hdf5, npy and llmc; null for 1e9, or 1e8 for llmc.
