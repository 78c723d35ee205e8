# Defaults for users' copies of release 0.1's report_tokens.py. Today's script has its own.
output_file: report.html  # The page to write.
samples: 300  # How many documents of each output are decoded, to measure bytes a token.
count: 3  # How many of those are shown.
random_seed: 0  # Seeds the choice of documents.
