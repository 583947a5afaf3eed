"""The style of every figure, the definition of a plot, and how figures are saved."""

import base64
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import matplotlib.rcsetup
from matplotlib.figure import Figure

from uqbench.results.stored_run import StoredRun
from uqbench.util import files

BLUE = "#0072b2"
RED = "#d55e00"
GREEN = "#009e73"
GREY = "#8a94a3"
COLOURS = (BLUE, RED, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#000000", GREY)
DEFAULT_FIGURE_SIZE = (3.8, 3.2)
"""Width and height in inches."""
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = "os^x"
_MAX_INSIDE_LEGEND_ENTRIES = 6
"""A legend with more entries is placed to the right of its axes."""
_MAX_LEGEND_ROWS = 20
_RC_PARAMS = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=COLOURS),
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "legend.frameon": False,
    "text.parse_math": False,  # Class names may contain "$", and must not be parsed as formulas.
    "svg.fonttype": "none",
    "svg.hashsalt": "uqbench",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
}


class EmbeddedFigure(TypedDict):
    """A figure as the `figure_grid` macro of base.html takes it."""

    name: str
    caption: str
    data_url: str
    width_inches: float


@dataclass(frozen=True)
class CaptionedFigure:
    """A rendered figure. `name` is the stem of its files and its id in the page."""

    name: str
    figure: Figure
    caption: str

    def save(self, directory: Path, extra_format: str = "png") -> EmbeddedFigure:
        """Write the figure to `directory` as SVG and as `extra_format` ("png" or "pdf"), without timestamps."""
        metadata = {"CreationDate": None} if extra_format == "pdf" else None
        with files.staged(directory / f"{self.name}.{extra_format}") as temporary_path:
            self.figure.savefig(temporary_path, format=extra_format, dpi=150, metadata=metadata)
        self.figure.set_layout_engine("none")  # Reuse the layout that the first call computed.
        svg_path = directory / f"{self.name}.svg"
        with files.staged(svg_path) as temporary_path:
            self.figure.savefig(temporary_path, format="svg", dpi=150, metadata={"Date": None})
        return {
            "name": self.name,
            "caption": self.caption,
            "data_url": f"data:image/svg+xml;base64,{base64.b64encode(svg_path.read_bytes()).decode()}",
            "width_inches": self.figure.get_figwidth(),
        }


def shorten_names(names: Sequence[str], max_length: int) -> list[str]:
    """Abbreviate `names` to `max_length` characters by removing first their common prefix and then their middle.

    Names that become equal get a numeric suffix, which may exceed `max_length`.
    """
    if max(map(len, names)) > max_length:
        common_columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*names, strict=False))
        prefix = "".join(column[0] for column in common_columns)
        prefix = re.sub(r"[^\W_]*$", "", prefix)  # End at a word boundary.
        if len(prefix) > 3:
            names = [f"…{name[len(prefix) :]}" for name in names]
    head_length = max_length // 2
    tail_length = (max_length - 1) // 2
    short_names = [name if len(name) <= max_length else f"{name[:head_length]}…{name[-tail_length:]}" for name in names]
    return [name if short_names.count(name) == 1 else f"{name} #{number}" for number, name in enumerate(short_names, 1)]


class SeriesStyle(NamedTuple):
    colour: Any
    line_style: str
    marker: str


def get_series_style(series_index: int, series_count: int) -> SeriesStyle:
    """Return the style of one of `series_count` series. Styles are unique for up to 80 series."""
    colours = COLOURS
    if series_count > len(COLOURS):
        colours = matplotlib.colormaps["tab20"].colors  # type: ignore[attr-defined]
    cycle_index, colour_index = divmod(series_index, len(colours))
    style_index = cycle_index % len(_LINE_STYLES)
    return SeriesStyle(colours[colour_index], _LINE_STYLES[style_index], _MARKERS[style_index])


def use_report_style() -> AbstractContextManager[None]:
    """Return a context manager that applies the Matplotlib settings of reports."""
    return matplotlib.rc_context(_RC_PARAMS)


@dataclass(frozen=True)
class RunSeries:
    """The legend name and colour of one run in a plot. `name` is empty if the axes show no other run."""

    name: str = ""
    colour: str = BLUE

    def format_label(self, suffix: str = "") -> str:
        """Return a legend label that joins the run's name and `suffix`."""
        return ", ".join(filter(None, [self.name, suffix]))


DrawFunction = Callable[[Any, StoredRun, RunSeries], None]
"""Takes Matplotlib axes, a run and its series, and draws the run on the axes."""


@dataclass(frozen=True)
class Plot:
    """The definition of a plot of one run or several.

    name: The stem of the plot's files, and its id in the page.
    applies_to: Returns a true value if a run has the data that `draw` needs.
    separate_panels: Whether several runs get one panel each, instead of sharing the axes.
    get_figure_size: Returns the width and height in inches of a run's figure in its report.
    """

    name: str
    x_label: str
    y_label: str
    caption: str
    draw: DrawFunction
    applies_to: Callable[[StoredRun], object] = lambda run: True
    separate_panels: bool = False
    get_figure_size: Callable[[StoredRun], tuple[float, float]] = lambda run: DEFAULT_FIGURE_SIZE

    def draw_runs(self, axes: Any, runs: Sequence[StoredRun], run_names: Sequence[str]) -> None:
        """Draw `runs` on `axes`, with `run_names` as legend labels or panel titles."""
        run_count = len(runs)
        has_several_panels = self.separate_panels and run_count > 1
        panels = [axes] * run_count
        if has_several_panels:
            axes.set_axis_off()
            panels = [
                axes.inset_axes((index / run_count, 0, 0.92 / run_count, 1), title=name)
                for index, name in enumerate(run_names)
            ]
        for index, (panel, run, name) in enumerate(zip(panels, runs, run_names, strict=True)):
            panel.set(xlabel=self.x_label, ylabel=self.y_label)
            series = RunSeries() if self.separate_panels else RunSeries(name, get_series_style(index, run_count).colour)
            self.draw(panel, run, series)
            if self.separate_panels and index > 0:  # Later panels share the y axis and legend of the first.
                panel.set_ylabel("")
                panel.tick_params(labelleft=False)
            else:
                _add_legend(panel)
        if has_several_panels:
            _share_y_limits(panels)


def _add_legend(axes: Any) -> None:
    """Add a legend with one entry for each distinct label, if there is any."""
    handles, labels = axes.get_legend_handles_labels()
    handle_by_label = dict(zip(labels, handles, strict=True))
    if not handle_by_label:
        return
    placement = {}
    if len(handle_by_label) > _MAX_INSIDE_LEGEND_ENTRIES:
        column_count = math.ceil(len(handle_by_label) / _MAX_LEGEND_ROWS)
        placement = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": column_count, "fontsize": 7}
    axes.legend(list(handle_by_label.values()), list(handle_by_label), **placement)


def _share_y_limits(panels: Sequence[Any]) -> None:
    limits = sorted(limit for panel in panels for limit in panel.get_ylim())
    for panel in panels:
        panel.set_ylim(sorted((limits[0], limits[-1]), reverse=bool(panel.yaxis_inverted())))


def render_figures(run: StoredRun, *plots: Plot) -> Iterator[CaptionedFigure]:
    """Yield a report figure for each of `plots` that applies to `run`."""
    for plot in plots:
        if not plot.applies_to(run):
            continue
        figure = Figure(plot.get_figure_size(run), layout="constrained")
        axes = figure.add_subplot()
        plot.draw_runs(axes, [run], [""])
        legend = axes.get_legend()
        if legend and len(legend.texts) > _MAX_INSIDE_LEGEND_ENTRIES:
            figure.set_size_inches(4.2 + 2 * math.ceil(len(legend.texts) / _MAX_LEGEND_ROWS), 3.8)
        yield CaptionedFigure(plot.name, figure, plot.caption)


def define_plot(name: str, x_label: str, y_label: str, caption: str, **fields: Any) -> Callable[[DrawFunction], Plot]:
    """Return a decorator that turns a draw function into a `Plot`. `fields` are the optional fields of `Plot`."""
    return lambda draw: Plot(name, x_label, y_label, caption, draw, **fields)
