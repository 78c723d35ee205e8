"""A stage's results are made once, by any worker, and made again only if they are damaged."""

from pathlib import Path
from types import SimpleNamespace

from lmprep_common.export.stage import Stage
from lmprep_common.run.claims import TaskClaims
from support import traced


def result_of(number):
    with open("trace", "a") as trace:
        trace.write(f"{number}\n")
    return bytes([number]) * number


def stage_of_a_new_run():
    for name in ("parts", "claims"):
        Path(name).mkdir(exist_ok=True)
    run = SimpleNamespace(output=SimpleNamespace(work=Path()), claims=TaskClaims(Path("claims"), 1), workers=2)
    return Stage(run, "squares", 6, result_of)


def test_only_what_is_lost_or_damaged_is_done_again():
    stage_of_a_new_run().complete()
    assert sorted(traced("trace")) == list("012345")
    Path("trace").unlink()
    stored = sorted(Path("parts").iterdir())
    stored[0].write_bytes(bytes(4))
    stored[2].unlink()
    stored[4].write_bytes(stored[5].read_bytes())
    stage = stage_of_a_new_run()
    stage.complete()
    assert [stage.read(number) for number in range(6)] == [bytes([number]) * number for number in range(6)]
    assert sorted(traced("trace")) == list("024")
