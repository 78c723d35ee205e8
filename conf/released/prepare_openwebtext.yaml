# Defaults for users' copies of release 0.1's prepare_openwebtext.py. Today's script has its own.
input: ${sample:openwebtext}
shuffle: false  # Shuffle the articles in each shard, and the shards in metadata.list.
random_seed: 1234  # Seeds that shuffle.
