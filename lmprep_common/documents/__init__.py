"""The job that writes the kept records out again, as JSONL or Parquet, and the opening of its output.

Workers store each batch of records as one compressed *frame*. A file is made of whole frames, all of one input.
"""
