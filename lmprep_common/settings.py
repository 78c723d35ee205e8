"""The types of the keys that scripts share. Their defaults and explanations are in conf/."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from lmprep_common import UserError

# These keys say how or where a job runs. All other keys decide what it writes.
RUN_KEYS = frozenset(
    {"output_dir", "overwrite", "rank", "world_size", "workers", "engine", "cluster", "dry_run"}
    | {"data_root", "download_from", "batch_bytes", "on_bad_record", "log_interval"}
)


def one_of(*choices: Any) -> Any:
    return field(metadata={"choices": choices})


def at_least(minimum: int) -> Any:
    return field(metadata={"minimum": minimum})


@dataclass(kw_only=True)
class Checked:
    """Enforces `one_of` and `at_least`, which OmegaConf's types cannot express."""

    def __post_init__(self) -> None:
        for key in fields(self):
            value = getattr(self, key.name)
            choices, minimum = key.metadata.get("choices"), key.metadata.get("minimum")
            if choices and value not in choices:
                allowed = ", ".join("null" if choice is None else choice for choice in choices)
                raise UserError(f"{key.name}={value} is not one of: {allowed}.")
            if minimum is not None and value is not None and not value >= minimum:
                raise UserError(f"{key.name}={value} must be at least {minimum}.")


@dataclass(kw_only=True)
class TokenizerSettings:
    path: str | None = None
    vocab_file: str | None = None
    merge_file: str | None = None
    lowercase: bool | None = None
    eos_id: int | None = None
    eos_token: str | None = None
    revision: str | None = None


@dataclass(kw_only=True)
class ClusterSettings(Checked):
    name: str = one_of("local", "slurm")
    partition: str | None
    account: str | None
    qos: str | None
    cpus: int = at_least(1)
    mem_gb: int = at_least(1)
    time_min: int = at_least(1)
    array_parallelism: int = at_least(1)
    max_requeues: int = at_least(0)


@dataclass(kw_only=True)
class ToolSettings(Checked):
    """Of the scripts that read finished tokens."""

    input: Any
    tokenizer: TokenizerSettings  # only for other tools' files


@dataclass(kw_only=True)
class OutputSettings(Checked):
    input: Any  # a path or a list of paths
    output_dir: str  # the command line fills in the default
    overwrite: bool

    def data_settings(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key not in RUN_KEYS}


@dataclass(kw_only=True)
class JobSettings(OutputSettings):
    data_root: str
    download_from: str | None
    on_bad_record: str = one_of("fail", "skip")
    max_record_bytes: int = at_least(1)
    batch_bytes: int = at_least(1024)
    workers: int | None = at_least(0)
    world_size: int = at_least(1)
    rank: int | None = at_least(0)
    dry_run: bool
    cluster: ClusterSettings

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank is not None and self.rank >= self.world_size:
            raise UserError(f"rank={self.rank} must be below world_size={self.world_size}: ranks count from 0.")


@dataclass(kw_only=True)
class TokenSettings(JobSettings):
    input_format: str = one_of("auto", "jsonl", "parquet", "arrow", "csv", "tsv", "wet", "lines", "blocks", "whole")
    text_key: str
    tokenizer: TokenizerSettings
    special_tokens: str = one_of("match", "text")
    ftfy: bool
    normalizer: str | None = one_of(None, "NFC", "NFKC")
    engine: str = one_of("auto", "reference")
