"""Finished tokens to other finished tokens: merging, choosing, mixing and packing their documents.

job.py shows the whole way. inputs.py opens the inputs, and merge.py joins them into one corpus. Each document of that
is a row, and the steps in selection.py, mix.py and near_duplicates/ pass `Rows` on without moving a token. splits.py
parts the rows that are left, and split_files.py has the format describe the files of each part. With many documents,
shared_split.py leaves most of that work to all ranks.
"""
