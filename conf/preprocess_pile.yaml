defaults:
  - schema
  - sweep_checks
  - shared/logging
  - shared/job
  - shared/tokens
  - _self_
  - dataset: sample
  - tokenizer: gpt2
  - cluster: local
  - optional local@_global_: site
  - experiment: null

input: ${sample:documents.jsonl}
ftfy: true
no_artifacts: false  # Leave out preprocessing_args.json.
