"""The keys that scripts share, with their defaults. The comment beside a field, or just above it, is its --help."""

from dataclasses import asdict, dataclass, field
from typing import Any

from lmprep_common import SAMPLE_DIR, UserError
from lmprep_common.keys import (
    Checked,
    Role,
    at_least,
    changed_default,
    indirect_key,
    location,
    marker_key,
    one_of,
    placed_by_script,
    rules_of,
    run_key,
    same_job,
    scrubbed,
)
from lmprep_common.reading.readers.registry import INPUT_FORMATS


def preset(name: str | None) -> Any:
    """Declares the default of the `tokenizer` key, which is the name of a file in conf/tokenizer/."""
    return field(default_factory=TokenizerSettings, metadata={"preset": name})


def sample(name: str) -> str:
    """Returns the path of an input that ships with lmprep."""
    return str(SAMPLE_DIR / name)


@dataclass(kw_only=True)
class TokenizerSettings:
    """The keys under `tokenizer`."""

    # A tokenizer.json, a SentencePiece .model, a folder, or a Hub id with or without a file.
    path: str | None = location(None, replaces_preset="tokenizer")
    revision: str | None = location(None)  # For a Hub id: a commit, tag or branch; null for the cached or latest main.
    # GPT-2's vocab.json or BERT's vocab.txt; wins over path.
    vocab_file: str | None = location(None, replaces_preset="tokenizer")
    merge_file: str | None = location(None)  # GPT-2's merges.txt.
    lowercase: bool | None = None  # For BERT's vocab.txt; null lower-cases if the vocabulary has no capitals.
    eos_id: int | None = None  # The id that ends a document; wins over eos_token. By default the tokenizer's own.
    eos_token: str | None = None  # The same, by its text.
    # End documents with the EOS that the tokenizer declares, even where that ends a chat's turn, as <|im_end|> does.
    declared_eos: bool = changed_default(marker_key(False))
    # Add the tokens that only the tokenizer_config.json beside the tokenizer lists.
    added_tokens: bool = changed_default(indirect_key(True))


@dataclass(kw_only=True)
class ClusterSettings(Checked):
    """The keys under `cluster`."""

    name: str = one_of("local", "slurm", default="local")  # Set by cluster=local or cluster=slurm.
    partition: str | None = None  # Slurm partition; null for the site's default.
    account: str | None = None  # Slurm account.
    qos: str | None = None  # Slurm quality of service.
    cpus: int = at_least(1, 4)  # CPUs, and so workers, for each task.
    mem_gb: int = at_least(1, 8)  # Memory for each task; allow about 1 GB a CPU, and 2 more.
    time_min: int = at_least(1, 240)  # Time limit for each task. One that runs out is requeued and resumes.
    array_parallelism: int = at_least(1, 256)  # The most tasks that run at once.
    # How often a task may run out of time. A preemption counts too if it comes in the last fifth, or the last
    # 10 minutes, of the time limit.
    max_requeues: int = at_least(0, 20)


@dataclass(kw_only=True)
class ToolSettings(Checked):
    """The keys of a script that reads finished tokens. Ours carry their tokenizer; other tools' files need one."""

    # An output's folder, a token file or prefix, a glob, or [a,list,of,them].
    input: Any = location(replaces_preset="dataset")
    tokenizer: TokenizerSettings = preset(None)
    dtype: str | None = None  # Of another tool's files without a header or index: uint16, uint32 or the like.


@dataclass(kw_only=True)
class RunSettings(Checked):
    """The keys of every script that writes an output."""

    # By default a folder under outputs/, named after the script and the settings that change the data.
    output_dir: str = run_key()
    # Replace an output made from other settings, inputs or code. Matching work is always kept.
    overwrite: bool = run_key(False)
    dry_run: bool = run_key(False)  # Print the tokens, disk and time to expect; write no data.
    data_root: str = run_key("${oc.env:LMPREP_DATA,data}")  # The folder under which presets look for their data.
    # Worker processes; null for the CPUs this job may use, 0 to run in this process for a debugger.
    workers: int | None = run_key(at_least(0, None))
    world_size: int = run_key(at_least(1, 1))  # How many ranks share the work. -m runs them all.
    rank: int | None = run_key(at_least(0, None))  # Do only this rank's share, counting from 0; null does everything.
    # With cluster=slurm: queue the tasks, print the array's id and the status command, and exit.
    detach: bool = run_key(False)
    cluster: ClusterSettings = run_key(field(default_factory=ClusterSettings))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank is not None and self.rank >= self.world_size:
            raise UserError(f"rank={self.rank} must be below world_size={self.world_size}: ranks count from 0.")
        if self.detach and self.cluster.name != "slurm":
            raise UserError("detach=true needs cluster=slurm. On this machine, put nohup before the command.")

    def as_dict(self) -> dict[str, Any]:
        """Returns all keys as plain data, without secrets."""
        return scrubbed(asdict(self))

    def data_settings(self) -> dict[str, Any]:
        """Returns the keys that decide what the job writes, as plain data without secrets."""
        values = self.as_dict()
        return {key: values[key] for key in values if rules_of(type(self), key).role is not Role.RUN}


@dataclass(kw_only=True)
class OutputSettings(RunSettings):
    """The keys of a job that finds its input by itself, in place of `lm.read` or `lm.finished`."""

    # An output's folder, a token file or prefix, a glob, or [a,list,of,them].
    input: Any = location(replaces_preset="dataset")


@dataclass(kw_only=True)
class ExportSettings(RunSettings):
    """The keys of a script that writes finished tokens anew."""

    format: str  # megatron, hdf5, npy, nanogpt, llmc, parquet or olmo.
    prefix: str = "corpus"  # Starts the names of megatron, npy, llmc and parquet files.
    val_fraction: float = at_least(0, 0.0)  # The share of documents to hold out, by the hash of their source text.
    shuffle: bool = False  # Shuffle the documents across the whole corpus.
    dedup: bool = False  # Keep only the first of the documents that have the same tokens and loss mask.
    pack: int | None = at_least(2, None)  # For parquet and npy: shuffled rows of this many tokens, of whole documents.
    # With pack, for a conversation that is longer than a row: fail, drop, or truncate, which keeps its start.
    on_too_long: str = one_of("fail", "drop", "truncate", default="fail")
    # Accept inputs of which only some were decontaminated, or against different items.
    uneven_decontamination: bool = run_key(False)
    random_seed: int = 1234  # Seeds every shuffle and draw, but never the choice of val.
    token_per_file: int | None = at_least(1, None)  # null for 1e9, or 1e8 for llmc and parquet. Megatron has one file.


@dataclass(kw_only=True)
class JobSettings(RunSettings):
    """The keys of every script that reads a corpus."""

    # A file, folder, glob, URL or [list,of,them]; taken in sorted order.
    input: Any = location(sample("documents.jsonl"), replaces_preset="dataset")
    download_from: str | None = run_key(None)  # Where to get a preset's corpus; shown when it is missing.
    extend: bool = run_key(False)  # Accept new input files for a finished output, and tokenize only those.
    # Files of evaluation items, named as input is. Documents that hold one are dropped.
    decontaminate: Any = location(None)
    decontaminate_keys: list[str] | None = None  # The keys or dotted paths of an item's text; null for every string.
    ngram: int = at_least(1, 13)  # A document that shares this many words in a row with an item is contaminated.
    # An item, or its question, of fewer than ngram words is matched whole, from this many words up.
    min_item_words: int = at_least(1, 8)
    # published finds the question, choices and examples in an item. strings takes all the strings of a record, in
    # order, and matches only runs of ngram words.
    decontaminate_as: str = changed_default(indirect_key(one_of("published", "strings", default="published")))
    # fail stops at a record that cannot be read. skip counts it and lists its file, line and reason.
    on_bad_record: str = run_key(one_of("fail", "skip", default="fail"))
    max_record_bytes: int = at_least(1, 256 << 20)  # A larger record is a bad record.
    # The unit of work and of resuming. Lower it for a slow filter, raise it past a few terabytes.
    batch_bytes: int = run_key(at_least(1024, 2 << 20))
    # In a log, a progress line once this many more records are done; null for one every 30 seconds.
    log_interval: int | None = run_key(at_least(1, None))


@dataclass(kw_only=True)
class RecordSettings(JobSettings):
    """The keys of a script that reads records in any of the input formats."""

    # auto (by name and first bytes), jsonl, parquet, arrow, csv, tsv, wet, lines, blocks (between blank lines), whole.
    input_format: str = changed_default(one_of(*INPUT_FORMATS, default="auto"))
    # auto, or reference, which turns the fast paths off. The bytes are the same.
    engine: str = run_key(one_of("auto", "reference", default="auto"))


@dataclass(kw_only=True)
class CleaningSettings(RecordSettings):
    """The keys of a script that takes a plain text from each record, and may clean it."""

    text_key: str = "text"  # The key or column that holds the text, or a dotted path to it.
    ftfy: bool = False  # Repair the text with ftfy.fix_text.
    normalizer: str | None = one_of(None, "NFC", "NFKC", default=None)  # NFC or NFKC. It applies without ftfy too.


@dataclass(kw_only=True)
class TokenizingSettings(RecordSettings):
    """The keys of a script that tokenizes records other than plain texts, such as conversations."""

    tokenizer: TokenizerSettings = preset("gpt2")
    # The job stops if a larger share of its tokens is the unknown token: the tokenizer probably does not cover the
    # language.
    max_unknown_share: float = run_key(at_least(0, 0.02))


# A class of its own, so that its key comes before the tokenizer's. The order of keys is that of a folder's name.
@dataclass(kw_only=True)
class _SpecialTokenSettings(CleaningSettings):
    # What becomes of text that spells a special token. match: that token. text: it stays text. auto: it stays text,
    # but the job stops if over 1% of the documents do so, since those were probably marked on purpose.
    special_tokens: str = changed_default(same_job(one_of("auto", "match", "text", default="auto"), "auto", "text"))


@dataclass(kw_only=True)
class TokenSettings(TokenizingSettings, _SpecialTokenSettings):
    """The keys of a script that cleans and tokenizes plain texts."""

    # Start each document with the tokenizer's BOS. null does as the tokenizer does: yes where it starts a text with
    # BOS and ends it with nothing, as Llama, Mistral and Gemma do.
    add_bos_token: bool | None = changed_default(placed_by_script(marker_key(None)))
