"""The manifest, and the names of the other bookkeeping files. docs/formats.md describes its contents."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from lmprep_common import UserError, older_rules
from lmprep_common.storage.files import checksum_of

FORMAT_VERSION = 2  # It rises only when an older reader would misread an output.
RULES = 3  # It rises with each release. The outputs of lower rules go through older/.
MANIFEST = "manifest.json"
TABLE = "documents.table"
DROPPED = "dropped.table"
TOKENIZER = "tokenizer.saved"
BAD_RECORDS = "bad_records.log"
CORPUS_FOLDER = "data"  # of an output that is itself a corpus; its manifest lies beside that folder
WORK_FOLDER = "lmprep-work-"  # hidden, and followed by the job's fingerprint


class JobKind(StrEnum):
    """What a job reads."""

    PREPARE = "prepare"  # A corpus.
    FILTER = "filter"  # A corpus too, but it writes records in place of tokens.
    EXPORT = "export"  # Finished tokens. A mix is an export too.


class HashOf(StrEnum):
    """What the column `hash` of a document table was taken of. export/comparison.py says what follows from it."""

    TEXT = "text"  # As the preparing job read it, before its steps. What a filter job wrote is a text like any other.
    CONVERSATION = "conversation"  # What it says, whatever its layout and template.
    SPELLING = "spelling"  # A conversation's record as it was written, under the older rules for chat.
    IDS = "ids"  # Another tool's tokens, with whatever markers they had.


# Every field that is added to the classes below needs a default: the one that holds for manifests without it.
# Where no single value does, older/manifests.py fills it in.
@dataclass
class MarkerIds:
    """The ids that stand around each document, such as BOS and EOS."""

    before: list[int]
    after: list[int]

    def __str__(self) -> str:
        return f"{self.before} before and {self.after} after each document"


@dataclass(kw_only=True)
class ScriptText:
    """The user's code that made an output, and the small files that it read."""

    name: str
    text: str
    # The text of each module that it imports from outside installed packages, by its path from the folder that
    # imports start at, such as "filters/quality.py". None if that was not recorded.
    helpers: dict[str, str] | None = None
    compiled: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each such module that has no text
    packages: dict[str, str] = field(default_factory=dict)  # the version of each installed package that it imports
    files: dict[str, str] = field(default_factory=dict)  # the text of those in `Manifest.tracked` that are small
    is_file: bool = True  # False for code from a notebook, whose `text` is only a description
    values: str | None = None  # A digest of its functions and values in memory. It counts if Python called the job.
    data: dict[str, str] = field(default_factory=dict)  # A digest of each global that held data. It counts otherwise.
    obstacle: str | None = None  # A value that could not be described, so that no other job is the same as this one.
    is_runnable: bool = True  # False if it needs a library that is gone
    shipped_as: str | None = None  # The name of lmprep's own script that this is, if it is one.


@dataclass(kw_only=True)
class TokenizerFacts:
    """The tokenizer that made an output's ids."""

    name: str
    library: str
    sha256: str
    vocab_size: int
    max_id: int
    eos_id: int | None
    pad_id: int | None
    revision: str | None = None
    file: str = ""  # where the output keeps it


@dataclass(kw_only=True)
class Input:
    """One file that a job read. Its name is relative to `Manifest.input_root`."""

    name: str
    size: int
    mtime_ns: int
    version: str = ""
    format: str | None = None
    crc32: str | None = None  # of a local file's bytes as stored, in 8 hex digits; known once the job is finished
    seen_at: str | None = None  # where a file with this checksum was last read, if it has moved since the job


@dataclass(kw_only=True)
class Decontamination:
    """The evaluation items that a job's documents were checked against."""

    ngram: int
    items: int
    too_short: int  # of those, with fewer than `ngram` words
    digest: str  # of the items that were read, wherever their files are
    rule: str = ""  # a digest of what reading the items as published adds to their strings; empty if nothing
    min_words: int | None = None  # an item was matched whole from this many words up
    short_places: list[str] = field(default_factory=list)  # of the first items that are too short to match


class ChunkSizes(TypedDict):
    """How retmmap padded each sequence."""

    size: int
    stride: int
    retrieval_db: bool
    pad_id: int


class StoredReading(TypedDict, total=False):
    """Those of a job's `ReadOptions` that decide which documents a file holds."""

    max_record_bytes: int
    keys: tuple[str, ...]
    join_lists: bool
    strip_lines: bool
    record_keys: tuple[str, ...]
    verbatim_members: bool


class ChatKeys(TypedDict, total=False):
    """The keys of prepare_chat.py that decide a conversation's text and mask. One that is missing has its default."""

    messages_key: str
    prompt_key: str | list[str] | None
    completion_key: str | None
    roles: dict[str, Any] | None
    preference: str
    reasoning: str
    ignore_keys: str | list[str] | None
    special_tokens: str
    train_on: str
    max_length: int | None
    on_too_long: str


class ChatTemplates(TypedDict):
    """A tokenizer's chat templates by their names, and the tokens that they refer to by names such as bos_token."""

    templates: dict[str, str]
    named_tokens: dict[str, str]


class ChatRecipe(ChatKeys, ChatTemplates):
    """The arguments of `chat_from_recipe`. A key that is not declared here is lost when a manifest is loaded."""


@dataclass(kw_only=True)
class Recipe:
    """How a source's text became tokens, as plain data, so that `verify` need not run a script."""

    key: str
    reading: StoredReading
    ftfy: bool = False
    normalizer: str | None = None
    special_tokens: str | None = None
    edited_by_script: bool = False
    own_encoding: bool | None = None  # whether a script's code did make or change ids; None if that is not known
    is_bos_single: bool = False  # a text that starts with a matched BOS gets no second one
    sentences: bool = False
    keep_newlines: bool = False
    chunking: ChunkSizes | None = None
    chat: ChatRecipe | None = None
    has_older_chat_rules: bool = False  # `verify` cannot repeat them
    decontaminated: Decontamination | None = None  # by this job
    inherited_decontamination: Decontamination | None = None  # by the filter jobs that wrote all of its inputs

    @property
    def any_decontamination(self) -> Decontamination | None:
        return self.decontaminated or self.inherited_decontamination


@dataclass(kw_only=True)
class Source:
    """One input file that documents came from, and what it gave to a token set."""

    path: str
    format: str
    recipe: int | None  # counts in `Manifest.recipes`; None for another tool's tokens
    hash_of: HashOf = HashOf.TEXT
    documents: int = 0
    tokens: int = 0
    digest: str | None = None


@dataclass(kw_only=True)
class Counts:
    """What became of a job's documents. The counts balance: read + repeated = written + dropped."""

    read: int = 0
    repeated: int = 0
    written: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    tokens: int = 0
    sequences: int = 0
    text_bytes: int = 0
    bad_records: int = 0
    cleaned: int = 0
    edited_by_script: int = 0
    ids_edited_by_script: int = 0  # documents, of the batches where a step changed what the encoder gave
    surrogates_replaced: int = 0
    special_tokens_in_text: int = 0
    documents_with_special_tokens: int = 0  # whose text spells one
    unknown_tokens: int = 0
    noted: dict[str, int] = field(default_factory=dict)  # whatever else the steps counted

    def add(self, other: "Counts") -> None:
        for name, value in vars(other).items():
            own = getattr(self, name)
            if isinstance(value, dict):
                total = {key: own.get(key, 0) + value.get(key, 0) for key in sorted(own | value)}
            else:
                total = own + value
            setattr(self, name, total)

    def drops(self) -> str:
        """Returns the drops by reason, worded to follow other counts in a line."""
        return "".join(f"; {count:,} dropped: {reason}" for reason, count in self.dropped.items())


@dataclass(kw_only=True)
class Packing:
    """How a token set was packed into rows of `length` tokens, each filled with whole documents."""

    length: int
    rows: int
    padding: int  # tokens that the rows lack
    cuts: int  # of documents longer than a row
    pad_id: int = 0
    concatenation_cuts: int = 0  # if the documents were only joined, and cut into such rows
    table: str = ""  # the file that says which pieces of documents make up each row
    places: str = ""  # the same pieces in the order of their documents


@dataclass(kw_only=True)
class TokenSetInfo:
    """Files that are read as one run of documents. A job has one for each JSON key; an export, one for each split."""

    name: str
    format: str
    files: list[str]
    table: str
    dtype: str  # of the tokens; empty if there are none
    markers: MarkerIds | None  # None if there are no tokens, or if another tool's files left them unknown
    counts: Counts
    sources: list[Source]
    masks: list[str] = field(default_factory=list)
    dropped_table: str | None = None
    causes: list[tuple[str, str]] = field(default_factory=list)  # of that table's rows: a reason and its detail
    kept_table: str | None = None  # beside `dropped_table`, row for row: the copy that was kept of each duplicate
    packing: Packing | None = None
    documents_by_file: list[int] = field(default_factory=list)  # only if there are no tokens to find them by


@dataclass(kw_only=True)
class Output:
    """One file of an output."""

    name: str
    size: int
    crc32: str


@dataclass(kw_only=True)
class Share:
    """One source of a mix. The tokens are those of the training split."""

    name: str
    weight: float
    max_epochs: float
    sources: int = 0  # how many of each stream's `sources` are its own; they follow those of the shares before
    available: int = 0
    asked: int = 0
    got: int = 0
    share: float = 0.0  # of all that was got
    epochs: float = 0.0
    val_documents: int | None = None  # what it gave to validation; None if that was not recorded
    val_tokens: int | None = None


@dataclass(kw_only=True)
class JobRecord:
    """What an output remembers of its own job, and of each earlier one. A field added here is part of the lineage.

    The fields with defaults are empty in a lineage that did not record them.
    """

    lmprep_version: str
    kind: JobKind = JobKind.PREPARE
    command: str  # of this job alone, also if it was a point of a sweep
    arguments: list[str] = field(default_factory=list)  # the key=value words of that command
    working_directory: str = ""
    settings: dict[str, Any]
    # The dotted keys among `settings` that count by what they lead to, such as the inputs, and not by their value.
    indirect_keys: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    tokenizer: TokenizerFacts | None = None
    markers: MarkerIds | None = None
    tracked: dict[str, str] = field(default_factory=dict)  # by "key=file", a digest of its content
    script: ScriptText
    input_root: str  # the folder that holds all its inputs
    inputs: list[Input] = field(default_factory=list)
    # The rest is known only when the work is done.
    mix: list[Share] = field(default_factory=list)
    recipes: list[Recipe] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)


@dataclass(kw_only=True)
class Upstream(JobRecord):
    """An earlier job whose documents went into this one, as its manifest had it then. An export has no recipes."""

    manifest: str  # where that was
    counts: dict[str, Counts]  # by stream
    decontaminated: Decontamination | None = None  # by this job itself

    def total(self) -> Counts:
        total = Counts()
        for counts in self.counts.values():
            total.add(counts)
        return total


@dataclass(kw_only=True)
class Manifest(JobRecord):
    """All that is known of an output."""

    lmprep_format: int = FORMAT_VERSION
    rules: int = 3  # The `RULES` of its release; 2 for 0.1 and 0.2.
    aliases: dict[str, str] = field(default_factory=dict)  # by key, another value that writes the same bytes
    variant: str | None = None  # of the format, where more than the settings decides it
    # What else decides the bytes, as the job has worked it out. Each key is a phrase that fits before "changed".
    derived: dict[str, str] = field(default_factory=dict)
    inputs: list[Input]  # which only a lineage may lack
    lineage: list[Upstream] = field(default_factory=list)  # every earlier job once, after those that it read
    # The rest is known only when the work is done.
    streams: list[TokenSetInfo] = field(default_factory=list)
    is_cleaning_counted: bool = True  # whether `Counts.cleaned` is known

    @property
    def has_older_rules(self) -> bool:
        return self.rules < RULES

    def total(self) -> Counts:
        total = Counts()
        for info in self.streams:
            total.add(info.counts)
        return total

    @property
    def has_tokens(self) -> bool:
        """Whether the output holds a tokenizer's ids, and not text or records. An export may not know the tokenizer."""
        return self.tokenizer is not None or self.kind is JobKind.EXPORT


def prefixed(*parts: str) -> str:
    """Joins the parts of a file's name with dots, leaving out those that are empty."""
    return ".".join(filter(None, parts))


def encode(record: Manifest | dict[str, Any], indent: int | None = 1) -> bytes:
    if isinstance(record, Manifest):  # the mark by which a manifest is known as ours comes first
        record = {"lmprep_format": record.lmprep_format} | vars(record)
    # A file name that is not UTF-8 holds surrogates, which become JSON escapes.
    text = json.dumps(record, indent=indent, ensure_ascii=False, default=vars)
    return text.encode(errors="backslashreplace") + b"\n"


def decode(content: bytes, path: Path) -> Manifest:
    try:
        values = json.loads(content)
        version = values["lmprep_format"]
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, from a newer lmprep. Upgrade to read it.")
        older_rules.upgrade(values)
        return msgspec.convert(values, Manifest)
    except (ValueError, LookupError, TypeError, AttributeError, msgspec.ValidationError):
        raise UserError(f"{path} is damaged, or is not an lmprep manifest.") from None


def load(path: Path) -> Manifest:
    return decode(path.read_bytes(), path)


def missing_or_resized(manifest: Manifest, folder: Path) -> list[str]:
    """Describes each file of the output that is gone or has another size."""
    sizes = {folder / output.name: output.size for output in manifest.outputs}
    problems = []
    for path in sizes:
        if not path.is_file():
            problems.append(f"{path} is missing")
            continue
        size = path.stat().st_size
        if size != sizes[path]:
            problems.append(f"{path} has {size:,} bytes, not {sizes[path]:,}")
    return problems


def with_wrong_checksum(outputs: Iterable[Output], folder: Path) -> list[str]:
    """Reads every file that has the right size, and describes those whose content has changed."""

    def problem(output: Output) -> str | None:
        path = folder / output.name
        if not path.is_file() or path.stat().st_size != output.size:
            return None
        if checksum_of(path, 0, output.size) == int(output.crc32, 16):
            return None
        return f"{path} does not match its checksum"

    with ThreadPoolExecutor(4) as threads:
        return [found for found in threads.map(problem, outputs) if found]
