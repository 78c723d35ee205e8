"""Lists the digest of each shipped script. Run it after an edit that leaves the script's outputs as they were.

Only a listed script finds the outputs of its predecessors finished. A user's edit of it makes another job.
"""

import json

from lmprep_common import SCRIPTS_DIR
from lmprep_common.identity.code import code_digest
from lmprep_common.older.todays_terms import SHIPPED_SCRIPTS


def listing():
    digests = {path.stem: code_digest(path.read_text("utf-8")) for path in sorted(SCRIPTS_DIR.glob("[a-z]*.py"))}
    return json.dumps(digests, indent=1) + "\n"


if __name__ == "__main__":
    SHIPPED_SCRIPTS.write_text(listing())
