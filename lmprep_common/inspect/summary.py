"""What an output holds and how a trainer takes it; or, of an unfinished job, what is missing."""

import os
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from lmprep_common import UserError
from lmprep_common.messages import some_of
from lmprep_common.run.summary import Line, lineage_lines, mix_lines, packing_lines
from lmprep_common.run.unfinished import unfinished_job
from lmprep_common.storage.manifest import Manifest, MarkerIds, Share, TokenSetInfo, Upstream
from lmprep_common.tokens.own import OwnTokenSet
from lmprep_common.tokens.token_set import TokenSet

_MOST_LINEAGE = 20


class Facts(dict[str, Any]):
    """Facts by name, ready for JSON, together with the lines that say the same in a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[Line] = []

    def add(self, name: str, value: Any, text: str | None = None) -> None:
        """Adds a fact that takes one label. It is not printed if it is None, and as `text` if that is given."""
        self[name] = value
        if value is None:
            return
        if text is None:
            text = f"{value:,}" if isinstance(value, int) else str(value)
        first, *others = text.split("\n")
        self.lines += [Line(name, first), *(Line("", line) for line in others)]

    def add_table(self, name: str, value: Any, lines: Iterable[Line]) -> None:
        """Adds a fact that brings its own lines."""
        self[name] = value
        self.lines += lines


class SplitShare(NamedTuple):
    """What one source of a mix gave to one split."""

    share: Share
    documents: int
    tokens: int


def as_text(facts: Facts) -> str:
    return "\n".join(map(str, facts.lines))


def of_finished(token_set: TokenSet) -> Facts:
    """Describes a token set. Of another tool's files without an index, it reads all tokens to count the documents."""
    facts = Facts()
    facts.add("path", token_set.path)
    if isinstance(token_set, OwnTokenSet):
        _require_tables(token_set)
        facts.add("state", "finished")
    else:
        facts.add("state", "unknown: it has no manifest")
    layouts = sorted(token_set.index.layouts)
    facts.add("format", " ".join([*layouts, token_set.format.name]))
    facts.add("files", len(token_set.files))
    facts.add("documents", len(token_set) if token_set.has_boundaries else None)
    facts.add("tokens" if token_set.format.holds_tokens else "bytes", len(token_set.tokens))
    facts.add("dtype", token_set.tokens.dtype.name)
    tokenizer = token_set.tokenizer_facts
    facts.add("tokenizer", tokenizer.name if tokenizer else None)
    _add_markers(facts, token_set.info.markers)
    if isinstance(token_set, OwnTokenSet):
        _add_from_manifest(facts, token_set)
    else:
        facts.update(dict.fromkeys(["read", "dropped", "trainer", "packing", "mix", "lineage"]))
    return facts


def of_unfinished(work: Path) -> Facts:
    facts = Facts()
    facts.add("path", str(work.parent))
    facts.add("state", "unfinished")
    found = unfinished_job(work)
    if not found:
        facts.add("missing", ["the record of the job"], "the record of the job")
        facts.add("finish", "the command that started it")
        return facts
    if found.share_done is not None:
        count = len(found.job.inputs)
        whole = count - len(found.missing_inputs)
        facts.add("done", f"{found.share_done:.1%} of the input; {whole:,} of {count:,} files whole")
    missing = found.missing_inputs or ["the assembly of the output files"]
    facts.add("missing", missing, some_of(missing))
    facts.add("finish", command_of(found.job, work.parent))
    return facts


def command_of(job: Manifest, folder: Path, *more: str) -> str:
    """What does all of the job in `folder`, from anywhere. The stored command may be one rank's."""
    if not job.command:
        return " with ".join(["the call of lm.run that started it", *more])
    words = [word for word in shlex.split(job.command) if not word.startswith("rank=")]
    if any(word.startswith(("--rank", "--world_size")) for word in words):
        words.append("rank=null")
    if not {"-m", "--multirun", "cluster=slurm"} & set(words):  # it may have moved; a sweep names its own folders
        words.append(f"output_dir={os.path.abspath(folder)}")
    return f"cd {shlex.quote(job.working_directory)} && {shlex.join([*words, *more])}"


def is_validation(info: TokenSetInfo) -> bool:
    """Tells whether a set of an export is its `val`, or one source's `val/NAME`."""
    return info.name.partition("/")[0] == "val"


def shares_in(mix: list[Share], info: TokenSetInfo) -> list[SplitShare]:
    """Adds up what each source of a mix gave to one of its splits."""
    shares = []
    first = 0
    for share in mix:
        files = info.sources[first : first + share.sources]
        first += share.sources
        shares.append(SplitShare(share, sum(file.documents for file in files), sum(file.tokens for file in files)))
    return shares


def _require_tables(token_set: OwnTokenSet) -> None:
    info = token_set.info
    names = [info.table, info.dropped_table]
    if info.packing:
        names += [info.packing.table, info.packing.places]
    problems = token_set.size_problems([token_set.folder / name for name in names if name])
    if problems:
        raise UserError(f"The output is damaged: {problems[0]}. action=verify names the command that repairs it.")


def _add_markers(facts: Facts, markers: MarkerIds | None) -> None:
    facts.add("markers", asdict(markers) if markers else None, str(markers))


def _add_from_manifest(facts: Facts, token_set: OwnTokenSet) -> None:
    manifest = token_set.manifest
    info = token_set.info
    facts.add("read", info.counts.read)
    drops = "; ".join(f"{count:,} {reason}" for reason, count in info.counts.dropped.items())
    facts.add("dropped", info.counts.dropped, drops or "none")
    facts.add("trainer", "\n".join(token_set.format.trainer_lines(manifest, info, token_set.folder)))
    if info is manifest.streams[-1]:
        notes = token_set.format.trainer_notes(manifest, token_set.folder)
        facts.add_table("notes", notes, [Line("note", note) for note in notes])

    facts.update(packing=None, mix=None, lineage=None)
    if info.packing:
        facts.add_table("packing", asdict(info.packing), packing_lines(info.packing))
    if manifest.mix:
        _add_mix(facts, manifest, info)
    if manifest.lineage:
        jobs = [_of_upstream(job) for job in manifest.lineage]
        facts.add_table("lineage", jobs, lineage_lines(manifest.lineage, _MOST_LINEAGE))


def _add_mix(facts: Facts, manifest: Manifest, info: TokenSetInfo) -> None:
    """Adds this split's own shares. Weights and epochs apply only to training."""
    total_weight = sum(share.weight for share in manifest.mix)
    if not is_validation(info):
        rows = [asdict(share) | {"asked_share": share.weight / total_weight} for share in manifest.mix]
        facts.add_table("mix", rows, mix_lines(manifest.mix))
        return
    given = [each for each in shares_in(manifest.mix, info) if each.documents]
    rows = []
    for share, documents, tokens in given:
        rows.append({"name": share.name, "documents": documents, "got": tokens, "share": tokens / info.counts.tokens})
    facts.add_table("mix", rows, _validation_lines(given, info.counts.tokens))

    validated = set()
    for split in filter(is_validation, manifest.streams):
        validated.update(each.share.name for each in shares_in(manifest.mix, split) if each.documents)
    others = [share.name for share in manifest.mix if share.name not in validated]
    lines = [Line("", f"no validation document from {', '.join(others)}")] if others else []
    facts.add_table("without_validation", others, lines)


def _validation_lines(shares: list[SplitShare], total_tokens: int) -> Iterator[Line]:
    width = max(len(name) for name in ["source", *(each.share.name for each in shares)])
    yield Line("mix", f"{'source':<{width}}  {'documents':>11}  {'tokens':>14}  {'share':>7}")
    for share, documents, tokens in shares:
        yield Line("", f"{share.name:<{width}}  {documents:>11,}  {tokens:>14,}  {tokens / total_tokens:>7.2%}")


def _of_upstream(job: Upstream) -> dict[str, Any]:
    total = job.total()
    return asdict(job) | {"documents": total.written, "tokens": total.tokens, "dropped": total.dropped}
