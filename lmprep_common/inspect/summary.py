"""What an output holds and how a trainer takes it; or, of an unfinished job, what is missing."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from lmprep_common import UserError
from lmprep_common.inspect.opening import tokens_in
from lmprep_common.messages import printable, some_of
from lmprep_common.run.summary import Line, counted_lines, lineage_lines, mix_lines, packing_lines
from lmprep_common.status.jobs import JobStatus
from lmprep_common.status.table import rows_of
from lmprep_common.storage.manifest import Manifest, Share, TokenSetInfo, Upstream
from lmprep_common.tokens.document_set import DocumentSet
from lmprep_common.tokens.own_set import OwnSet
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
    return printable("\n".join(map(str, facts.lines)))


def of_finished(document_set: DocumentSet) -> Facts:
    """Describes a set. Of another tool's files without an index, it reads all tokens to count the documents."""
    facts = Facts()
    facts.add("path", document_set.path)
    facts.add("state", "finished" if document_set.manifest else "unknown: it has no manifest")
    token_set = tokens_in(document_set)
    layouts = sorted(token_set.index.layouts) if token_set else []
    facts.add("format", " ".join([*layouts, document_set.format.name]))
    facts.add("files", len(document_set.files))
    facts.add("documents", len(document_set) if document_set.has_boundaries else None)
    if token_set:
        _add_tokens(facts, token_set)
    else:
        document_set.require_intact(document_set.files)
        facts.add("bytes", sum(path.stat().st_size for path in document_set.files))
        facts.update(dtype=None, tokenizer=None, markers=None)
    if isinstance(document_set, OwnSet):
        _add_from_manifest(facts, document_set)
    else:
        facts.update(dict.fromkeys(["read", "dropped", "trainer", "packing", "mix", "lineage"]))
    return facts


def of_unfinished(status: JobStatus) -> Facts:
    """Describes a job that has no finished output. One that is at work is given no command to finish it."""
    (row,) = rows_of([status])
    facts = Facts()
    facts.add("path", row.path)
    facts.add("state", "unfinished")
    facts.add("status", str(row.state))
    if status.manifest and status.share_done is not None:
        count = len(status.manifest.inputs)
        whole = count - len(status.missing_inputs)
        facts.add("done", f"{status.share_done:.1%} of the input; {whole:,} of {count:,} files whole")
    if row.seconds_left is not None:
        facts.add("progress", row.progress)
    if status.manifest:
        missing = status.missing_inputs or ["the assembly of the output files"]
        facts.add("missing", missing, some_of(missing))
    facts.add("cause", row.cause)
    facts.add("log", row.log)
    facts.add("finish", row.command)
    return facts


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


def _require_tables(document_set: OwnSet) -> None:
    info = document_set.info
    names = [info.table, info.dropped_table]
    if info.packing:
        names += [info.packing.table, info.packing.places]
    problems = document_set.size_problems([document_set.folder / name for name in names if name])
    if problems:
        raise UserError(f"The output is damaged: {problems[0]}. action=verify names the command that repairs it.")


def _add_tokens(facts: Facts, token_set: TokenSet) -> None:
    facts.add("tokens", len(token_set.tokens))
    facts.add("dtype", token_set.tokens.dtype.name)
    tokenizer = token_set.tokenizer_facts
    facts.add("tokenizer", tokenizer.name if tokenizer else None)
    markers = token_set.info.markers
    facts.add("markers", asdict(markers) if markers else None, str(markers))


def _add_from_manifest(facts: Facts, document_set: OwnSet) -> None:
    manifest = document_set.manifest
    info = document_set.info
    _require_tables(document_set)
    facts.add("read", info.counts.read)
    drops = "; ".join(f"{count:,} {reason}" for reason, count in info.counts.dropped.items())
    facts.add("dropped", info.counts.dropped, drops or "none")
    if info.counts.noted:
        facts.add_table("counted", info.counts.noted, counted_lines(info.counts.noted))
    facts.add("trainer", "\n".join(document_set.format.trainer_lines(manifest, info, document_set.folder)))
    if info is manifest.streams[-1]:
        notes = document_set.format.trainer_notes(manifest, document_set.folder)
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
    splits = list(filter(is_validation, manifest.streams))
    total_tokens = sum(split.counts.tokens for split in splits)  # with a set for each source, of all those
    given = [each for each in shares_in(manifest.mix, info) if each.documents]
    rows = []
    for share, documents, tokens in given:
        rows.append({"name": share.name, "documents": documents, "got": tokens, "share": tokens / total_tokens})
    facts.add_table("mix", rows, _validation_lines(given, total_tokens))

    validated: set[str] = set()
    for split in splits:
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
