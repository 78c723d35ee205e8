"""The keys that scripts share, with their defaults. The comment on a field, or just above it, is its --help."""

import json
from dataclasses import MISSING, asdict, dataclass, field, fields
from typing import Any, ClassVar

from lmprep_common import SAMPLE_DIR, UserError
from lmprep_common.reading.urls import without_secrets

# These keys say how or where a job runs. All other keys decide what it writes.
RUN_KEYS = frozenset(
    {"output_dir", "overwrite", "extend", "rank", "world_size", "workers", "engine", "cluster", "dry_run"}
    | {"data_root", "download_from", "batch_bytes", "on_bad_record", "log_interval"}
)


def one_of(*choices: Any, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"choices": choices})


def at_least(minimum: int, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"minimum": minimum})


def tracked_file(default: Any = MISSING) -> Any:
    """A key that names a file, folder or glob, or a list of them, whose content is part of the job's identity."""
    return field(default=default, metadata={"tracked": True})


def preset(name: str | None) -> Any:
    """The default of the `tokenizer` key: a file of conf/tokenizer/."""
    return field(default_factory=TokenizerSettings, metadata={"preset": name})


def sample(name: str) -> str:
    """The path of an input that ships with lmprep."""
    return str(SAMPLE_DIR / name)


def rule(settings: type, key: str, name: str) -> Any:
    """What `one_of` or its like said of a key, also if a script has since given the key another default."""
    declared = (vars(base).get("__dataclass_fields__", {}).get(key) for base in settings.__mro__)
    return next((each.metadata[name] for each in declared if each and name in each.metadata), None)


def scrubbed(values: dict[str, Any]) -> dict[str, Any]:
    """As JSON would give them back, and without the credentials in any URL."""

    def scrub(value: Any) -> Any:
        if isinstance(value, dict | list):
            return {k: scrub(v) for k, v in value.items()} if isinstance(value, dict) else list(map(scrub, value))
        return without_secrets(value) if isinstance(value, str) else value

    return scrub(json.loads(json.dumps(values, default=str)))


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


@dataclass(kw_only=True)
class Checked:
    """Enforces `one_of` and `at_least`, which OmegaConf's types cannot express."""

    def __post_init__(self) -> None:
        for key in fields(self):
            value = getattr(self, key.name)
            choices, minimum = (rule(type(self), key.name, name) for name in ("choices", "minimum"))
            if choices and value not in choices:
                allowed = ", ".join("null" if choice is None else str(choice) for choice in choices)
                raise UserError(f"{key.name}={value} is not one of: {allowed}.")
            if minimum is not None and value is not None and not value >= minimum:
                raise UserError(f"{key.name}={value} must be at least {minimum}.")


@dataclass(kw_only=True)
class TokenizerSettings:
    path: str | None = None  # A tokenizer.json, a SentencePiece .model, a folder, or a Hub id with or without a file.
    revision: str | None = None  # For a Hub id: a commit, tag or branch; null for the cached or latest main.
    vocab_file: str | None = None  # GPT-2's vocab.json or BERT's vocab.txt; wins over path.
    merge_file: str | None = None  # GPT-2's merges.txt.
    lowercase: bool | None = None  # For BERT's vocab.txt; null lower-cases if the vocabulary has no capitals.
    eos_id: int | None = None  # The id that ends a document; wins over eos_token. By default the tokenizer's own.
    eos_token: str | None = None  # The same, by its text.


@dataclass(kw_only=True)
class ClusterSettings(Checked):
    name: str = one_of("local", "slurm", default="local")  # Set by cluster=local or cluster=slurm.
    partition: str | None = None  # Slurm partition; null for the site's default.
    account: str | None = None  # Slurm account.
    qos: str | None = None  # Slurm quality of service.
    cpus: int = at_least(1, 4)  # CPUs, and so workers, for each task.
    mem_gb: int = at_least(1, 8)  # Memory for each task; allow about 1 GB a CPU, and 2 more.
    time_min: int = at_least(1, 240)  # Time limit for each task. One that runs out is requeued and resumes.
    array_parallelism: int = at_least(1, 256)  # The most tasks that run at once.
    max_requeues: int = at_least(0, 20)  # How often a task may run out of time. Preemptions do not count.


@dataclass(kw_only=True)
class ToolSettings(Checked):
    """Of the scripts that read finished tokens. Ours carry their tokenizer; other tools' files need these keys."""

    input: Any  # An output's folder, a token file or prefix, a glob, or [a,list,of,them].
    tokenizer: TokenizerSettings = preset(None)
    dtype: str | None = None  # Of another tool's files without a header or index: uint16, uint32 or the like.


@dataclass(kw_only=True)
class RunSettings(Checked):
    """Of every script that writes an output."""

    # Keys to which a copy of a released script gave a meaning of its own, before they became shared.
    OWN_KEYS: ClassVar[frozenset[str]] = frozenset()

    output_dir: str  # By default a folder under outputs/, named after the script and the settings that change the data.
    overwrite: bool = False  # Replace an output made from other settings, inputs or code. Matching work is always kept.
    dry_run: bool = False  # Print the tokens, disk and time to expect; write no data.
    data_root: str = "${oc.env:LMPREP_DATA,data}"  # The folder under which presets look for their data.
    # Worker processes; null for the CPUs this job may use, 0 to run in this process for a debugger.
    workers: int | None = at_least(0, None)
    world_size: int = at_least(1, 1)  # How many ranks share the work. -m runs them all.
    rank: int | None = at_least(0, None)  # Do only this rank's share, counting from 0; null does everything.
    cluster: ClusterSettings = field(default_factory=ClusterSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank is not None and self.rank >= self.world_size:
            raise UserError(f"rank={self.rank} must be below world_size={self.world_size}: ranks count from 0.")

    def as_dict(self) -> dict[str, Any]:
        return scrubbed(asdict(self))

    def data_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.as_dict().items() if key not in RUN_KEYS - self.OWN_KEYS}

    def shared(self, key: str) -> Any:
        """The value of a key that not every script has."""
        return None if key in self.OWN_KEYS else getattr(self, key, None)


@dataclass(kw_only=True)
class OutputSettings(RunSettings):
    input: Any  # An output's folder, a token file or prefix, a glob, or [a,list,of,them].


@dataclass(kw_only=True)
class ExportSettings(RunSettings):
    """Of the scripts that write finished tokens anew."""

    format: str  # megatron, hdf5, npy, nanogpt, llmc, parquet or olmo.
    prefix: str = "corpus"  # Starts the names of megatron, npy, llmc and parquet files.
    val_fraction: float = at_least(0, 0.0)  # The share of documents to hold out, by the hash of their source text.
    shuffle: bool = False  # Shuffle the documents across the whole corpus.
    dedup: bool = False  # Keep only the first of the documents that have the same source text and tokens.
    pack: int | None = at_least(2, None)  # For parquet and npy: shuffled rows of this many tokens, of whole documents.
    random_seed: int = 1234  # Seeds every shuffle and draw, but never the choice of val.
    token_per_file: int | None = at_least(1, None)  # null for 1e9, or 1e8 for llmc and parquet. Megatron has one file.


@dataclass(kw_only=True)
class JobSettings(OutputSettings):
    """Of every script that reads a corpus."""

    input: Any = sample("documents.jsonl")  # A file, folder, glob, URL or [list,of,them]; taken in sorted order.
    download_from: str | None = None  # Where to get a preset's corpus; shown when it is missing.
    extend: bool = False  # Accept new input files for a finished output, and tokenize only those.
    decontaminate: Any = None  # Files of evaluation items, named as input is. Documents that hold one are dropped.
    decontaminate_keys: list[str] | None = None  # The keys or dotted paths of an item's text; null for every string.
    ngram: int = at_least(1, 13)  # A document that shares this many words in a row with an item is contaminated.
    on_bad_record: str = one_of("fail", "skip", default="fail")  # skip counts it and lists its file, line and reason.
    max_record_bytes: int = at_least(1, 256 << 20)  # A larger record is a bad record.
    # The unit of work and of resuming. Lower it for a slow filter, raise it past a few terabytes.
    batch_bytes: int = at_least(1024, 2 << 20)


_INPUT_FORMATS = "auto", "jsonl", "parquet", "arrow", "csv", "tsv", "wet", "lines", "blocks", "whole"


@dataclass(kw_only=True)
class TokenSettings(JobSettings):
    """Of every script that tokenizes."""

    # auto (by name and first bytes), jsonl, parquet, arrow, csv, tsv, wet, lines, blocks (between blank lines), whole.
    input_format: str = one_of(*_INPUT_FORMATS, default="auto")
    text_key: str = "text"  # The key or column that holds the text, or a dotted path to it.
    ftfy: bool = False  # Repair the text with ftfy.fix_text.
    normalizer: str | None = one_of(None, "NFC", "NFKC", default=None)  # NFC or NFKC. It applies without ftfy too.
    # match: text that spells a special token becomes that token; text: it stays text.
    special_tokens: str = one_of("match", "text", default="match")
    engine: str = one_of("auto", "reference", default="auto")  # reference turns the fast paths off. Same bytes.
    tokenizer: TokenizerSettings = preset("gpt2")
