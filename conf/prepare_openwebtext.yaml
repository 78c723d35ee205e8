defaults:
  - schema
  - sweep_checks
  - shared/logging
  - shared/job
  - _self_
  - dataset: sample
  - cluster: local
  - optional local@_global_: site
  - experiment: null

input: ${sample:openwebtext}
shuffle: false  # Shuffle the articles in each shard, and the shards in metadata.list.
random_seed: 1234  # Seeds that shuffle.
