"""Filling the page's template. Jinja escapes all stored text, and the charts hold only dates and numbers."""

import math
from collections.abc import Mapping, Sequence
from importlib.resources import files

import jinja2
import pygal
from markupsafe import Markup
from pygal.style import Style

from config.times import format_duration
from jobs.queue.ledger.days import HostDay
from jobs.report import summary
from jobs.report.rows import Report
from scheduler.observe.logs import printable

_DATES_SHOWN = 4  # under a chart


def render(report: Report) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"number": _number, "duration": format_duration, "printable": printable, "shade": _shade}
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    days = report.days
    outcomes = {"finished": [day.finished for day in days], "failed": [day.failed_again for day in days]}
    return template.render(
        report=report,
        title=summary.title(report),
        sentences=summary.sentences(report),
        terms=summary.TERMS,
        silences=summary.SILENCES,
        state_words=summary.state_words,
        backlog_chart=_chart(report, {"backlog": [day.skipped for day in days]}),
        releases_chart=_chart(report, {"released": [day.released for day in days]}),
        outcomes_chart=_chart(report, outcomes),
    )


def _chart(report: Report, series: Mapping[str, Sequence[int | None]]) -> Markup:
    """Bars for each day. The name of a series is that of its colour in the page's style sheet."""
    style = Style(
        background="transparent",
        plot_background="transparent",
        foreground="currentColor",
        foreground_strong="currentColor",
        foreground_subtle="currentColor",
        guide_stroke_color="var(--line)",
        major_guide_stroke_color="var(--line)",
        colors=[f"var(--{name})" for name in series],
        value_colors=["currentColor"] * len(series),
        font_family="inherit",
        label_font_size=13,
        major_label_font_size=13,
        opacity="1",
    )
    chart = pygal.StackedBar(
        style=style,
        width=440,
        height=230,
        margin=12,
        js=[],
        disable_xml_declaration=True,
        show_legend=False,
        show_minor_x_labels=False,
        truncate_label=-1,
        order_min=0,
        max_scale=5,
        min_scale=2,
        value_formatter=lambda value: f"{value:,.0f}",
    )
    chart.x_labels = dates = [f"{day.day:%b} {day.day.day}" for day in report.days]
    chart.x_labels_major_every = math.ceil(len(dates) / _DATES_SHOWN)
    for name, values in series.items():
        chart.add(name, values)
    return Markup(chart.render())


def _number(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _shade(host: HostDay) -> str:
    """The colour of a host's day in the timeline."""
    if host.finished and host.failed_again:
        return "mixed"
    return "finished" if host.finished else "failed" if host.failed_again else "line"
