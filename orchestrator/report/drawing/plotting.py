"""A chart as PDF and PNG, at the width of a paper's column."""

import io
import math
import warnings
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis as DrawnAxis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from metatrail.orchestrator.report.drawing.charts import LARGEST, Axis, Chart, Series
from metatrail.orchestrator.report.drawing.templating import shortened

INCHES, SMALL_INCHES = (3.25, 2.1), (2.2, 1.7)  # without the legend
LEGEND_ROW_INCHES, LETTERS_PER_INCH, HANDLE_LETTERS = 0.16, 20, 7
LONGEST_LABEL = 48
DODGE = 0.25  # of the gap between two named ticks, over which the series' bars are spread
DASHES = ("-", (0, (4, 1.2)), (0, (1, 1)), (0, (5, 1, 1, 1)), (0, (2.5, 2)))
DOTS = "os^DvPX"
STYLE = {
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # like Times; both come with matplotlib
    "font.size": 9,
    "legend.fontsize": 8,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "figure.dpi": 200,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e4e7eb",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "legend.borderaxespad": 0,
    "legend.columnspacing": 1,
    "legend.handletextpad": 0.4,
    "legend.labelspacing": 0.3,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # many publishers refuse the default, Type 3
    "text.parse_math": False,  # a $ in a name stays text
}


def pictures(chart: Chart) -> dict[str, bytes]:
    """By suffix. The same chart gives the same bytes, whatever the user's own style is."""
    png, pdf = io.BytesIO(), io.BytesIO()
    # It warns of each letter that its font lacks, and of names too long for the layout.
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings(action="ignore"):
        figure = drawn(chart)
        FigureCanvasAgg(figure).print_png(png)
        figure.set_layout_engine(None)  # or it would be worked out again
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None, "Subject": chart.note})
    return {"pdf": pdf.getvalue(), "png": png.getvalue()}


def drawn(chart: Chart) -> Figure:
    width, height = SMALL_INCHES if chart.small else INCHES
    labels = [shortened(one.label, LONGEST_LABEL) for one in chart.series if chart.legend]
    longest = max(map(len, labels), default=0) + HANDLE_LETTERS
    columns = max(int(width * LETTERS_PER_INCH // longest), 1)
    height += LEGEND_ROW_INCHES * math.ceil(len(labels) / columns)
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.set(xscale="log" if chart.x.log else "linear", yscale="log" if chart.y.log else "linear")

    series = [
        one._replace(marks=[m for m in one.marks if chart.x.shows(m.x) and chart.y.shows(m.y)])
        for one in chart.series
    ]
    dodged = chart.x.names and series[1:] and all(one.style == "line dots" for one in series)
    shifts = np.linspace(-DODGE / 2, DODGE / 2, len(series)) * bool(dodged)
    handles = [_plot(axes, one, shift) for one, shift in zip(series, shifts, strict=True)]
    axes.update_datalim([(x, 1) for x in chart.x.include], updatey=False)
    axes.update_datalim([(1, y) for y in chart.y.include], updatex=False)
    axes.autoscale_view()
    _label(axes.xaxis, chart.x)
    _label(axes.yaxis, chart.y)
    if (
        sum(len(name) + 1 for name in (chart.x.names or {}).values())
        > 0.8 * LETTERS_PER_INCH * width
    ):
        axes.tick_params("x", labelrotation=40, labelrotation_mode="xtick")
    if labels:
        figure.legend(handles, labels, loc="outside upper center", ncols=columns)
    return figure


def _plot(axes: Axes, series: Series, shift: float) -> Artist:
    x, y, spread = np.array(series.marks, float).reshape(-1, 3).T
    x, spread = x + shift, np.where(spread < LARGEST, spread, 0)
    dashes, dot = DASHES[series.shape % len(DASHES)], DOTS[series.shape % len(DOTS)]
    looks: dict[str, dict[str, Any]] = {
        "line": {"linestyle": dashes, "marker": dot if len(x) == 1 else ""},
        "line dots": {"linestyle": dashes, "marker": dot},
        "dots": {"linestyle": "", "marker": dot},
        "rings": {"linestyle": "", "marker": "o", "markersize": 8, "fillstyle": "none"},
        "crosses": {"linestyle": "", "marker": "x", "markersize": 5, "clip_on": False},
    }
    look = looks[series.style]
    if series.style == "crosses":
        look, y = look | {"transform": axes.get_xaxis_transform()}, 0 * y
    elif spread.any() and series.style == "line" and len(x) > 1:
        axes.fill_between(x, y - spread, y + spread, color=series.colour, alpha=0.16, linewidth=0)
    elif spread.any():
        axes.vlines(x, y - spread, y + spread, color=series.colour, linewidth=0.7)
    return axes.plot(x, y, color=series.colour, **look)[0]


def _label(side: DrawnAxis, axis: Axis) -> None:
    side.set_label_text(shortened(axis.label, LONGEST_LABEL))
    side.set_minor_locator(ticker.NullLocator())
    if axis.names is not None:
        side.set_ticks([*axis.names], [shortened(name, 20) for name in axis.names.values()])
        return
    low, high = side.get_view_interval()
    if axis.log and high > 5 * low:
        factors = [1.0] if high > 100 * low else [1.0, 3.0] if high > 15 * low else [1.0, 2.0, 5.0]
        side.set_major_locator(ticker.LogLocator(subs=factors, numticks=6))
    else:
        steps = [1, 2, 5, 10]
        side.set_major_locator(ticker.MaxNLocator(5, steps=steps, integer=axis.whole))
    side.set_major_formatter(ticker.FuncFormatter(lambda value, _: _tick_label(value)))


def _tick_label(value: float) -> str:
    for size, suffix in [(1e6, "M"), (1e3, "k")]:
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:z.4g}"
