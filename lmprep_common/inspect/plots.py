"""The report's plots, as SVG images. Their text stays text, so that the browser's fonts draw any script."""

import base64
import io
import itertools
import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from lmprep_common.inspect.measures import LENGTH_EDGES, Measured
from lmprep_common.messages import printable

_MOST_BARS = 12
_LONGEST_LABEL = 32
_LONGEST_NAME = 70
_SIZE = (6, 3.6)  # inches, without the legend
_LEGEND_LINE = 0.22
_LINE_STYLES = ("solid", "dashed", "dotted")  # so that equal curves, such as a sweep's validation sets, all show
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}


def plots_of(outputs: list[Measured]) -> dict[str, str | None]:
    """Gives each plot by its title, in base64, or None where there is nothing to plot."""
    if not outputs:
        return {}
    names = [output.name for output in outputs]
    drops = [output.document_set.info.counts.dropped for output in outputs]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # missing from the font that only measures the text
        return {
            "Document lengths": _histogram([each.lengths for each in outputs], LENGTH_EDGES, names, "tokens", "log"),
            "Tokens by input": _bars(_tokens_by_short_name(outputs), names, "tokens"),
            "Drops by reason": _bars(drops, names, "documents"),
            "Bytes a token": _bytes_a_token(outputs, names),
        }


def _tokens_by_short_name(outputs: list[Measured]) -> list[dict[str, int]]:
    """Names the inputs without the folder that they share. Paths and URLs may be among them, and share none."""
    paths = [path for output in outputs for path in output.tokens_by_input]
    shared = os.path.commonprefix(paths)  # noqa: RUF071  # commonpath refuses a URL beside a path
    cut = shared.rfind("/") + 1
    return [{path[cut:]: tokens for path, tokens in output.tokens_by_input.items()} for output in outputs]


def _bytes_a_token(outputs: list[Measured], names: list[str]) -> str | None:
    ratios = [[size.bytes / size.tokens for size in output.sizes] for output in outputs]
    largest = max(max(each, default=0) for each in ratios)
    edges = np.linspace(0, largest + 0.5, 31)
    counts = [np.histogram(each, edges)[0] for each in ratios]
    return _histogram(counts, edges, names, "UTF-8 bytes a token, in sampled documents", "linear")


def _histogram(counts: list[np.ndarray], edges: np.ndarray, names: list[str], label: str, scale: str) -> str | None:
    used = np.flatnonzero(np.sum(counts, 0))
    if not len(used):
        return None
    first = used[0]
    stop = used[-1] + 1
    axes = _new_axes(names)
    drawn = []
    for each, style in zip(counts, itertools.cycle(_LINE_STYLES)):
        drawn.append(axes.stairs(each[first:stop], edges[first : stop + 1], linewidth=1.8, linestyle=style))
    axes.set(xscale=scale, xlabel=label, ylabel="documents")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if scale == "log" and edges[stop] < 1000 * edges[first]:  # the powers of ten would be too few to read
        is_within_a_decade = edges[stop] < 10 * edges[first]
        axes.xaxis.set_minor_locator(LogLocator(subs="auto" if is_within_a_decade else (2, 5)))
        axes.xaxis.set_minor_formatter(EngFormatter(sep=""))
    _count_along(axes.yaxis)
    return _encoded(axes, drawn, names)


def _bars(values: Sequence[Mapping[str, int]], names: list[str], label: str) -> str | None:
    totals: Counter[str] = Counter()
    for each in values:
        totals += Counter(each)
    if not totals:
        return None
    shown = sorted(key for key, _ in totals.most_common(_MOST_BARS))
    if len(totals) > len(shown):
        label += f" (the {len(shown)} largest of {len(totals):,})"

    axes = _new_axes(names)
    height = 0.8 / len(values)
    places = np.arange(len(shown))
    drawn = []
    for number, each in enumerate(values):
        lengths = [each.get(key, 0) for key in shown]
        drawn.append(axes.barh(places - 0.4 + number * height, lengths, height, align="edge"))
    axes.set_yticks(places, [printable(_end_of(key, _LONGEST_LABEL)) for key in shown])
    axes.set_ylim(max(len(shown), 3) - 0.5, -0.5)
    axes.set_xlabel(label)
    _count_along(axes.xaxis)
    return _encoded(axes, drawn, names)


def _new_axes(names: list[str]) -> Any:
    width, height = _SIZE
    if len(names) > 1:
        height += _LEGEND_LINE * len(names)
    return Figure((width, height)).subplots()


def _count_along(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator(6, integer=True))
    axis.set_major_formatter(EngFormatter(sep=""))


def _end_of(text: str, most: int) -> str:
    if len(text) > most:
        return "…" + text[1 - most :]
    return text


def _encoded(axes: Any, drawn: list[Any], names: list[str]) -> str:
    if len(names) > 1:
        labels = [_end_of(name, _LONGEST_NAME) for name in names]
        axes.figure.legend(drawn, labels, loc="outside lower center", frameon=False)
    image = io.BytesIO()
    axes.figure.savefig(image, format="svg")
    return base64.b64encode(image.getvalue()).decode()
