# Defaults for users' copies of release 0.1's preprocess_pile.py. Today's script has its own.
input: ${sample:documents.jsonl}
ftfy: true
no_artifacts: false  # Leave out preprocessing_args.json.
