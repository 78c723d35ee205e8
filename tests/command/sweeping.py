"""A sweep of six points, of which one raises and one is killed. It is run locally and on Slurm."""

import json
from pathlib import Path

from support import TINY, copy_of, made_up_texts, run, write_jsonl

# Point 2 raises and point 4 waits, for as long as the file `trouble` exists. Point 4 says which process to kill.
BODY = [
    "import time",
    "with open(f'trace-{settings.point}', 'a') as trace:",
    "    trace.write('x')",
    "if settings.point == 2 and os.path.exists('trouble'):",
    "    raise ValueError('no luck')",
    "while settings.point == 4 and os.path.exists('trouble'):",
    "    Path('waiting.partial').write_text(str(os.getppid()))",
    "    os.replace('waiting.partial', 'waiting')",
    "    time.sleep(0.05)",
]
DOCUMENTS = 20


def six_points():
    write_jsonl("in.jsonl", made_up_texts(DOCUMENTS))
    Path("trouble").touch()
    script = copy_of("prepare_megatron", ".", ["from pathlib import Path", *BODY], "point: int = 1")
    return script, "input=in.jsonl", TINY, "workers=1", "point=1,2,3,4,5,6", "-m"


def rows():
    """By point, as another shell sees them."""
    listed = json.loads(run("inspect_tokens", "input=outputs/mine", "action=status", "json=true"))
    return {row["settings"]["point"]: row for row in listed}


def states():
    return [row["state"] for _, row in sorted(rows().items())]


def documents_seen():
    """By point, since the last call."""
    seen = {int(path.name[6:]): path.stat().st_size for path in Path().glob("trace-*")}
    for path in Path().glob("trace-*"):
        path.unlink()
    return seen
