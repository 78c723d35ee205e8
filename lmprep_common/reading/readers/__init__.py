"""One reader for each input format: a function that cuts a file into batches, and the `Batch` class that parses them.

A format of text, which may be compressed or lie in an archive, is a line in `registry.py`.
The binary formats are listed in `../segments.py`.
"""
