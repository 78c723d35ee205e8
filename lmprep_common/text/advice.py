"""Warns of what may surprise about a tokenizer."""

from lmprep_common.messages import warn
from lmprep_common.storage.manifest import MarkerIds
from lmprep_common.text.tokenizer import Markers, Tokenizer


def warn_of_surprises(tokenizer: Tokenizer, markers: MarkerIds, sample: list[str]) -> None:
    for warning in tokenizer.warnings(Markers(markers.before, markers.after), sample):
        warn(warning)
