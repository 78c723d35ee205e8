"""Writes the kept records out again, as JSONL or Parquet. formats/documents.py says how they are stored."""
