"""PyTorch loaders: the only part of lmprep that imports torch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("lmprep's loaders need PyTorch: pip install 'lmprep[torch]'", name=error.name) from error

from lmprep_common.loaders.sampler import GlobalBatchSampler
from lmprep_common.loaders.text import GptTextDataProcessor
from lmprep_common.loaders.tokens import TokenDataset

__all__ = ["GlobalBatchSampler", "GptTextDataProcessor", "TokenDataset"]
