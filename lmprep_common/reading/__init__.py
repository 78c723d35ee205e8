"""From input paths to documents.

`inputs` finds the files, and `detect` names the format of each. `segments` hands a file to its format's reader in
`readers/`, which cuts it into batches. `records` parses a batch and selects its texts as `Docs`.
"""
