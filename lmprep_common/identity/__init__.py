"""When two jobs are the same job, so that one may use the other's work. Nothing here writes a file.

Two jobs are the same if all of these are equal:

1. The code: the script, and every module that it imports from outside installed packages. Comments, docstrings and
   layout do not count. (`code.py`, `imports.py`)
2. What that code holds in memory at the start. For two commands, that is the data in its globals (`loaded_data.py`).
   If Python called either job, it is the functions and all the values that they reach (`values.py`).
3. The value of each key, unless its field declares otherwise. (`keys.py`, one folder up)
4. The contents of the tokenizer, of the inputs, and of the files that keys name. (`inputs.py`, `named_files.py`)

What cannot be described equals nothing. `same_job.py` records and compares all this, and `loading.py` lets a job run
only the code that was recorded.
"""
