# Defaults for users' copies of release 0.1's inspect_tokens.py. Today's script has its own.
action: summary  # summary, verify or show.
json: false  # summary and verify: print JSON, for programs.
samples: 100  # verify: how many documents to tokenize again from their source.
check_sources: true  # verify: read the source files again. false checks only the token files.
workers: null  # verify: worker processes; null for the CPUs this job may use.
document: null  # show: this document, counting from 0, or a [list] of them; null for some at random.
token: null  # show: the text around this offset in the tokens, counting from 0 across the files.
count: 3  # show: how many documents at random.
context: 200  # show: the most tokens to print at each end of a document, or on each side of `token`.
random_seed: 0  # Seeds the choice of documents.
