"""The table that names, for each duplicate that an export dropped, the copy that it kept.

It has a row for each row of the dropped table. docs/near_duplicates.md describes it for users.
"""

import numpy as np

KEPT_TABLE = "dropped.kept.table"
# The similarity is NaN for a document that was dropped for another reason, and so has no kept copy.
KEPT_ROW = np.dtype([("source", "<u4"), ("line", "<u8"), ("similarity", "<f4")])

# The reasons whose drops have a kept copy.
DUPLICATE = "duplicate"
NEAR_DUPLICATE = "near duplicate"
COPY_OF_VALIDATION = "copy of a validation document"
