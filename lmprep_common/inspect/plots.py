"""The report's plots, as SVG images. Their text stays text, so that the browser's fonts draw any script."""

import base64
import io
import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from lmprep_common.messages import printable

_MOST_BARS = 12
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}


def plots_of(outputs: list[dict[str, Any]], length_edges: np.ndarray) -> dict[str, str | None]:
    """By title, each in base64; None where there is nothing to plot."""
    names = [output["name"] for output in outputs]
    paths = [path for output in outputs for path in output["inputs"]]
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    inputs = [{os.path.relpath(path, root): n for path, n in output["inputs"].items()} for output in outputs]
    ratios = [ratio for output in outputs for ratio in output["ratios"]]
    ratio_edges = np.linspace(0, max(ratios, default=0) + 0.5, 31)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # missing from the font that only measures the text
        return {
            "Document lengths": _histogram([o["lengths"] for o in outputs], length_edges, names, "tokens", "log"),
            "Tokens by input": _bars(inputs, names, "tokens"),
            "Drops by reason": _bars([output["dropped"] or {} for output in outputs], names, "documents"),
            "Bytes a token": _histogram(
                [np.histogram(output["ratios"], ratio_edges)[0] for output in outputs],
                ratio_edges,
                names,
                "UTF-8 bytes a token, in sampled documents",
                "linear",
            ),
        }


def _histogram(counts: list[np.ndarray], edges: np.ndarray, names: list[str], label: str, scale: str) -> str | None:
    if not len(used := np.flatnonzero(np.sum(counts, 0))):
        return None
    axes = Figure((6, 3.6)).subplots()
    first, stop = used[0], used[-1] + 1
    drawn = [axes.stairs(each[first:stop], edges[first : stop + 1], linewidth=1.8) for each in counts]
    axes.set(xscale=scale, xlabel=label, ylabel="documents")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(EngFormatter(sep="") if edges[stop] < 10 * edges[first] else "")
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return _encoded(axes, drawn, names)


def _bars(values: Sequence[Mapping[str, int]], names: list[str], label: str) -> str | None:
    if not (totals := sum(map(Counter, values), Counter())):
        return None
    shown = sorted(key for key, _ in totals.most_common(_MOST_BARS))
    axes = Figure((6, 3.6)).subplots()
    height, places = 0.8 / len(values), np.arange(len(shown))
    drawn = [
        axes.barh(places + n * height - 0.4, [each.get(key, 0) for key in shown], height, align="edge")
        for n, each in enumerate(values)
    ]
    axes.set_yticks(places, [printable(key if len(key) <= 32 else f"…{key[-31:]}") for key in shown])
    axes.set_ylim(max(len(shown), 3) - 0.5, -0.5)
    axes.set_xlabel(label + (f" (the {len(shown)} largest of {len(totals):,})" if len(totals) > len(shown) else ""))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _encoded(axes, drawn, names)


def _encoded(axes: Any, drawn: list[Any], names: list[str]) -> str:
    if len(names) > 1:
        axes.figure.legend(drawn, [name[-70:] for name in names], loc="outside lower center", frameon=False)
    image = io.BytesIO()
    axes.figure.savefig(image, format="svg")
    return base64.b64encode(image.getvalue()).decode()
