"""The layout in which verify, compare and recipe print their results."""

from collections.abc import Mapping, Sequence

from lmprep_common.messages import printable


def labelled(groups: Mapping[str, Sequence[str]]) -> str:
    """Puts each line after the label of its group."""
    return printable("\n".join(f"{label:<12} {line}" for label, lines in groups.items() for line in lines))
