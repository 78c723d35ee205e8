"""Finds documents that are nearly alike, from their tokens. docs/near_duplicates.md gives the method.

shingles.py defines how alike two documents are. signatures.py gives each document a few keys, of which two documents
that are alike almost surely share one. clusters.py compares those that do, exactly. step.py joins the three.
"""
