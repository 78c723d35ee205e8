"""From input paths to documents.

`inputs` finds the files, here and in `remote/`. `side_files` and `described` leave out what is no data, and `overlaps`
and `table_logs` refuse what is ambiguous. `detect` names each file's format. `segments` hands a file to its format's
reader in `readers/`, which cuts it into batches. `records` parses a batch, and selects its texts as `Docs`.
"""
