"""Parts the rows that the last step gives into the splits, and counts each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.drops import DropList
from lmprep_common.export.hold_out import TRAIN, VAL
from lmprep_common.export.inputs import chat_sources
from lmprep_common.export.long_conversations import TRUNCATED, count_truncated
from lmprep_common.export.pack import Fit, PackingRequest
from lmprep_common.export.rows import Rows
from lmprep_common.export.shared_split import SharedSplit
from lmprep_common.storage.corpus import ROW, Corpus
from lmprep_common.storage.disk_array import DiskArray, from_file, scratch_path
from lmprep_common.storage.manifest import Counts, Share, Source
from lmprep_common.storage.row_order import selection


@dataclass(kw_only=True)
class Split:
    """The documents of one of an export's token sets."""

    name: str  # train, val or val/NAME
    corpus: Corpus
    counts: Counts
    sources: list[Source]  # of all inputs, with what each gave to this split
    drops: list[DropList]
    fit: Fit | None  # of its documents to rows, if it is packed
    table_bytes: DiskArray | None = None  # its document table, if any rank can make that


def splits_of(
    rows: Rows, shared: SharedSplit | None, sources: list[Source], packing: PackingRequest | None, pad_id: int
) -> list[Split]:
    """Runs the steps to their end. The training split comes first. With `shared`, that holds its documents."""
    names = rows.hold_out.names
    paths = dealt_out(rows.blocks, rows.hold_out.split_of, len(names), rows.corpus.scratch)
    chosen = [from_file(path, ROW) for path in paths]
    corpora = [selection(rows.corpus, table) for table in chosen]
    if shared:
        chosen[0] = shared.unsorted_rows()
        corpora[0] = shared.corpus(rows.corpus)
    _require_tokens(corpora, rows)

    # A mix's source that is left with no validation document gets no split. Its drops count under training.
    present = [number for number, corpus in enumerate(corpora) if corpus.documents]
    drop_home = np.array([number if number in present else 0 for number in range(len(names))])
    drops = rows.drops.by_split(lambda block: drop_home[rows.hold_out.split_of(block)], len(names))

    splits = []
    for number in present:
        corpus = corpora[number]
        if len(names) > 1:
            corpus.split = VAL if number else TRAIN
        counts, own_sources = _counted(chosen[number], drops[number], sources)
        fit = None
        if packing:
            is_chat = chat_sources(rows.workplace.inputs)
            truncated = count_truncated(chosen[number], rows.corpus, is_chat, packing.length) if is_chat.any() else 0
            if truncated:
                counts.noted[TRUNCATED] = truncated
            fit = Fit(chosen[number], packing.length, pad_id)
        splits.append(
            Split(name=names[number], corpus=corpus, counts=counts, sources=own_sources, drops=drops[number], fit=fit)
        )
    if shared:
        splits[0].table_bytes = shared.table
    if sum(split.counts.read for split in splits) != rows.corpus.documents:
        raise UserError("A step of the script lost or added documents. Drop them with rows.drop(is_dropped, reason).")
    if rows.shares and splits[0].counts.tokens != sum(share.got for share in rows.shares):
        raise UserError("A step after the mix's draw drops documents, which spoils the shares. Put it before the draw.")
    return splits


def dealt_out(
    blocks: Iterable[np.ndarray], part_of: Callable[[np.ndarray], np.ndarray], part_count: int, scratch: Path
) -> list[Path]:
    """Writes each row to the file of its part, which `part_of` gives by number. Rows keep their order."""
    paths = [scratch_path(scratch) for _ in range(part_count)]
    for path in paths:
        path.touch()
    for block in blocks:
        parts = part_of(block)
        sizes = np.bincount(parts)
        for part in np.flatnonzero(sizes).tolist():
            own = block if sizes[part] == len(block) else block.compress(parts == part)
            with paths[part].open("ab") as file:
                file.write(np.ascontiguousarray(own).data)
    return paths


def with_validation_sizes(shares: list[Share], splits: list[Split]) -> list[Share]:
    """A mix's shares, with what each source gave to validation."""
    if len(splits) == 1:
        return shares
    result = []
    first = 0
    for share in shares:
        own = [source for split in splits[1:] for source in split.sources[first : first + share.sources]]
        documents = sum(source.documents for source in own)
        result.append(replace(share, val_documents=documents, val_tokens=sum(source.tokens for source in own)))
        first += share.sources
    return result


def _require_tokens(corpora: list[Corpus], rows: Rows) -> None:
    training, *validation = corpora
    total = sum(corpus.documents for corpus in corpora)
    if not any(len(corpus.tokens) for corpus in corpora):
        (drops,) = rows.drops.by_split(lambda block: np.zeros(len(block), np.intp), 1)
        counts = Counts(dropped={each.reason: each.size for each in drops})
        raise UserError(f"No tokens are left to write, of {rows.corpus.documents:,} documents{counts.drops()}.")
    if not len(training.tokens):
        raise UserError(f"None of the {total:,} chosen documents falls to train. Lower val_fraction, or choose more.")
    if validation and not any(len(corpus.tokens) for corpus in validation):
        raise UserError(
            f"None of the {total:,} chosen documents falls to val. "
            "Raise val_fraction, above any earlier export's, or choose more."
        )


def _counted(chosen: DiskArray, drops: list[DropList], sources: list[Source]) -> tuple[Counts, list[Source]]:
    documents = np.zeros(len(sources), np.int64)
    tokens = np.zeros(len(sources), np.int64)
    repeated = sum(each.repeats for each in drops)
    for block in chosen.blocks():
        documents += np.bincount(block["source"], minlength=len(sources))
        tokens += np.bincount(block["source"], block["length"], len(sources)).astype(np.int64)
        repeated += int(np.count_nonzero(block["copy"]))
    dropped = {each.reason: each.size for each in drops}
    counts = Counts(
        read=len(chosen) + sum(dropped.values()) - repeated,
        repeated=repeated,
        written=len(chosen),
        dropped=dropped,
        tokens=int(tokens.sum()),
    )
    sizes = zip(sources, documents.tolist(), tokens.tolist(), strict=True)
    return counts, [replace(source, documents=count, tokens=size) for source, count, size in sizes]
