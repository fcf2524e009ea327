"""Line charts and the frontier chart, as SVG."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement, tostring

import leather
from markupsafe import Markup

from ranktrace_dashboard import render
from ranktrace_evaluation.reports.text import amount
from ranktrace_experiments.tradeoffs.results import DatasetTradeoffs, SweptPipeline, Tradeoffs

WIDTH, HEIGHT = 560, 250
_STYLES = 8
_DOTS_UP_TO = 14


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float | None]]
    """A value of None breaks the line."""
    style: str = ""
    """A class of the style sheet. By default each series has a colour and a dash pattern of its own."""


@dataclass(frozen=True)
class Chart:
    svg: Markup
    legend: tuple[tuple[str, str], ...]
    """Names and styles."""


class Exact(leather.Linear):  # type: ignore[misc]
    """The stock scale widens its domain to round numbers, which times and logarithms are not."""

    def __init__(self, low: float, high: float) -> None:
        self._low, self._high = (low, high) if high > low else (low - 1, high + 1)

    def contains(self, value: float) -> bool:
        return True

    def project(self, value: float, start: float, end: float) -> float:
        return round(start + (end - start) * (value - self._low) / (self._high - self._low), 1)


def lines(
    title: str,
    series: Sequence[Series],
    ticks: Mapping[float, str],
    label: Callable[[float], str],
    *,
    top: float | None = None,
    whole: bool = False,
) -> Chart | None:
    """Values run from zero to `top`, or to a round number above the largest. None if there is nothing to draw."""
    series = [each for each in series if any(y is not None for _, y in each.points)]
    if not series:
        return None
    xs = [x for each in series for x, _ in each.points]
    levels = round_levels(top or max(y or 0 for each in series for _, y in each.points), whole)
    chart = leather.Chart()
    chart.set_x_scale(Exact(min([*xs, *ticks]), max([*xs, *ticks])))
    chart.set_y_scale(Exact(0, levels[-1]))
    chart.add_x_axis(list(ticks), lambda x, *_: ticks[x])
    chart.add_y_axis(levels, lambda y, *_: label(y))
    styles = [each.style or f"s{place % _STYLES}" for place, each in enumerate(series)]
    for each, style in zip(series, styles, strict=True):
        chart.add_series(leather.Series(each.points), _Line(style))
    root = ElementTree.Element("svg", {"class": "chart", "viewBox": f"20 20 {WIDTH - 22} {HEIGHT - 38}", "role": "img"})
    root.set("aria-label", title)
    root.append(chart.to_svg_group(WIDTH, HEIGHT))
    legend = tuple((each.name, style) for each, style in zip(series, styles, strict=True))
    return Chart(Markup(ElementTree.tostring(root, encoding="unicode")), legend)


class _Line(leather.Line):  # type: ignore[misc]
    """With a class for the style sheet, and dots where a value has no neighbour to be joined to."""

    def __init__(self, style: str) -> None:
        super().__init__("currentColor")
        self._style = style

    def legend_to_svg(self, series: object, palette: object) -> list[object]:
        # The legend is HTML, which wraps and needs no guess at the width of a name.
        return []

    def to_svg(
        self, width: float, height: float, x: Exact, y: Exact, series: leather.Series, palette: object
    ) -> ElementTree.Element:
        group: ElementTree.Element = super().to_svg(width, height, x, y, series, palette)
        group.set("class", f"series {self._style}")
        values = [None, *series.values(1), None]
        for datum in series.data():
            alone = values[datum.i] is None and values[datum.i + 2] is None
            if datum.y is not None and (alone or len(values) <= _DOTS_UP_TO):
                place = {"cx": str(x.project(datum.x, 0, width)), "cy": str(y.project(datum.y, height, 0)), "r": "2.5"}
                ElementTree.SubElement(group, "circle", place)
        return group


def round_levels(most: float, whole: bool) -> list[float]:
    most = most or 1
    power = 10 ** math.floor(math.log10(most / 4))
    step = next(power * times for times in (1, 2, 2.5, 5, 10) if 4 * power * times >= most * (1 - 1e-9))
    step = math.ceil(step) if whole else step
    return [n * step for n in range(math.ceil(most / step - 1e-9) + 1)]


_INK, _FAINT, _LINE, _ACCENT, _GOOD, _SHEET = "#161b26", "#5f6878", "#e4e7ed", "#2c5bd0", "#08775a", "#fff"
_MARKS = {"frontier": (_ACCENT, _ACCENT), "undecided": (_ACCENT, _SHEET), "dominated": ("#8793a8", "#8793a8")}
_FONT, _LETTER, _LONGEST = 12, 6.6, 40
_FILE_WIDTH, _FILE_HEIGHT, _HEADING = 760, 420, 30
_NOT_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")

_Box = tuple[float, float, float, float]
_Spot = tuple[float, float, str]


def inline(result: Tradeoffs, part: DatasetTradeoffs, width: int, height: int) -> Markup | None:
    """None if no pipeline was timed."""
    if (panel := _panel(result, part, width, height)) is None:
        return None
    margin = 0.05 * width - 4
    box = f"{margin:g} {margin - 4:g} {width - 2 * margin:g} {height - 2 * margin + 8:g}"
    root = Element("svg", {"class": "pareto", "viewBox": box, "role": "img"})
    root.set("aria-label", f"{result.metric} against p95 latency. The table of pipelines has the same figures.")
    root.append(panel)
    return Markup(_xml(root))


def document(result: Tradeoffs) -> str:
    """An SVG file, with one panel for each dataset."""
    height = _FILE_HEIGHT * len(result.datasets) + _HEADING
    size = {"width": str(_FILE_WIDTH), "height": str(height)}
    root = Element("svg", size, xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_FILE_WIDTH} {height}", role="img")
    root.attrib |= {"font-family": "Inter, system-ui, Helvetica, Arial, sans-serif", "font-size": str(_FONT)}
    SubElement(root, "title").text = result.verdict
    SubElement(root, "rect", size, fill=_SHEET)
    for at, part in enumerate(result.datasets):
        group = SubElement(root, "g", transform=f"translate(0 {at * _FILE_HEIGHT + 14})")
        mark = "model-labelled " if result.model_labelled_by else ""
        heading = _text(group, 38, 16, f"{part.dataset}: {mark}{result.metric} against latency", _INK)
        heading.attrib |= {"font-size": "15", "font-weight": "600"}
        if (panel := _panel(result, part, _FILE_WIDTH, _FILE_HEIGHT)) is not None:
            group.append(panel)
        if untimed := [each.label for each in part.pipelines if not each.latency_ms]:
            _text(group, 38, 32, f"Not timed, so not drawn: {', '.join(untimed)}"[:110], _FAINT)
    left = 44.0
    for standing, words in (("frontier", "on the frontier"), ("undecided", "undecided"), ("dominated", "dominated")):
        _dot(root, left, height - 20, standing)
        _text(root, left + 11, height - 16, words, _FAINT)
        left += 5.6 * len(words) + 38
    _text(root, left, height - 16, "Bars are 95% intervals. The ring is the choice.", _FAINT)
    return _xml(root) + "\n"


def _panel(result: Tradeoffs, part: DatasetTradeoffs, width: int, height: int) -> Element | None:
    timed = [each for each in part.pipelines if each.latency_ms]
    if not timed:
        return None
    times = [_time(each) for each in timed]
    spare = max(0.08 * (max(times) - min(times)), 0.2)
    left, right = min(times) - spare, max(times) + spare
    low, high = min(each.interval[0] for each in timed), max(each.interval[1] for each in timed)
    step = round_levels(high - low, False)[1]
    levels = [n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
    chart = leather.Chart()
    chart.set_x_scale(Exact(left, right))
    chart.set_y_scale(Exact(levels[0], levels[-1]))
    ticks = _ticks(left, right, width // 90)
    chart.add_x_axis(list(ticks), lambda x, *_: ticks[x], "p95 latency in ms, log scale")
    digits = 2 if math.isclose(step, round(step, 2)) else 3
    chart.add_y_axis(levels, lambda y, *_: f"{y:.{digits}f}")
    points = leather.Series([(_time(each), each.metrics[result.metric]) for each in timed])
    chart.add_series(points, _Pipelines(timed, part.choice, result.latency_budget_ms))
    group: Element = chart.to_svg_group(width, height)
    group.remove(group[0])  # The background.
    for axis in group.iterfind(".//g[@class='axis bottom']/.."):
        for element in (each for part in axis[:2] for each in part.iter()):
            if element.tag == "text":
                del element.attrib["font-family"], element.attrib["font-size"]
                element.set("fill", _FAINT)
            elif element.tag == "line":
                element.set("stroke", _LINE)
    return group


def _time(each: SweptPipeline) -> float:
    return math.log10(each.latency_ms["p95"])


def _ticks(left: float, right: float, most: int) -> dict[float, str]:
    powers = range(math.floor(left), math.ceil(right) + 1)
    for multiples in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        values = [m * 10.0**power for power in powers for m in multiples if left <= math.log10(m) + power <= right]
        if len(values) <= most:
            break
    return {math.log10(value): f"{value:,.10g}" for value in values[:: math.ceil(len(values) / most) or 1]}


class _Pipelines(leather.Shape):  # type: ignore[misc]
    def __init__(self, pipelines: Sequence[SweptPipeline], choice: str | None, budget: float | None) -> None:
        self._pipelines, self._choice, self._budget = pipelines, choice, budget

    def validate_series(self, series: object) -> None:
        pass

    def to_svg(
        self, width: float, height: float, x: Exact, y: Exact, series: leather.Series, palette: object
    ) -> Element:
        group = Element("g")
        places = [(x.project(datum.x, 0, width), y.project(datum.y, height, 0)) for datum in series.data()]
        taken: list[_Box] = [(across - 7, down - 7, across + 7, down + 7) for across, down in places]
        if self._budget and (edge := max(x.project(math.log10(self._budget), 0, width), 0)) < width:
            area = {"x": f"{edge:g}", "width": f"{width - edge:g}", "height": f"{height:g}", "class": "over"}
            SubElement(group, "rect", area, fill=_FAINT, opacity="0.09")
            _path(group, f"M{edge:g} 0V{height:g}", _FAINT, "budget").set("stroke-dasharray", "4 3")
            words = f"over {self._budget:,.10g} ms"
            start = min(edge + 6, width - _LETTER * len(words))
            _text(group, start, height - 7, words, _FAINT).set("class", "faint")
            taken.append((start, height - 20, start + _LETTER * len(words), height))
        _path(group, _staircase(places, width), _ACCENT, "steps").attrib |= {
            "opacity": "0.7",
            "stroke-dasharray": "2 3",
        }
        drawn = sorted(zip(self._pipelines, places, strict=True), key=lambda pair: self._precedence(pair[0]))
        for each, (across, down) in reversed(drawn):
            point = SubElement(group, "g", {"class": f"point {each.standing}"})
            told = render.metric(next(iter(each.metrics.values()))), render.duration(each.latency_ms["p95"])
            SubElement(point, "title").text = f"{each.label}: {told[0]} in {told[1]}"
            low, high = (y.project(limit, height, 0) for limit in each.interval)
            bar = f"M{across - 3:g} {low:g}h6m-3 0V{high:g}m-3 0h6"
            _path(point, bar, _MARKS[each.standing][0], "range").set("opacity", "0.5")
            _dot(point, across, down, each.standing)
            if each.label == self._choice:
                ring = {"cx": f"{across:g}", "cy": f"{down:g}", "class": "ring", "stroke-width": "2"}
                SubElement(point, "circle", ring, r="8.5", fill="none", stroke=_GOOD)
        for each, place in drawn:
            self._name(group, each, _beside(place, places), (width, height), taken)
        return group

    def _precedence(self, each: SweptPipeline) -> tuple[bool, int]:
        return each.label != self._choice, list(_MARKS).index(each.standing)

    def _name(
        self, group: Element, each: SweptPipeline, spots: Sequence[_Spot], size: tuple[float, float], taken: list[_Box]
    ) -> None:
        """In the first free place beside its point. With none free, it is left to the tooltip."""
        words = each.label if len(each.label) <= _LONGEST else each.label[: _LONGEST - 1] + "\N{HORIZONTAL ELLIPSIS}"
        words += f" (cost {amount(each.cost_per_1000)})" if each.cost_per_1000 else ""
        length = _LETTER * len(words)
        for edge, top, anchor in spots:
            start = edge if anchor == "start" else edge - length
            box = start, top, start + length, top + 14
            inside = box[0] >= 0 and box[2] <= size[0] and box[1] >= -8 and box[3] <= size[1]
            if inside and not any(box[0] < o[2] and o[0] < box[2] and box[1] < o[3] and o[1] < box[3] for o in taken):
                taken.append(box)
                faint = each.standing == "dominated"
                text = _text(group, edge, top + 11, words, _FAINT if faint else _INK)
                text.attrib |= {"class": "name faint" if faint else "name", "text-anchor": anchor, "stroke": _SHEET}
                text.attrib |= {"stroke-width": "3", "stroke-linejoin": "round", "paint-order": "stroke"}
                text.attrib |= {"font-weight": "600"} if each.label == self._choice else {}
                return


def _beside(place: tuple[float, float], places: Sequence[tuple[float, float]]) -> list[_Spot]:
    """Where a name may go, best first: away from a close neighbour, so that it is not taken for the neighbour's."""
    across, down = place
    crowded_above = any(abs(x - across) < 24 and 0 < down - y < 24 for x, y in places)
    tops = (down + 3, down - 7, down + 17) if crowded_above else (down - 18, down + 5, down - 7, down - 32)
    return [(across + side, top, anchor) for top in tops for side, anchor in ((11, "start"), (-11, "end"))]


def _staircase(places: Sequence[tuple[float, float]], width: float) -> str:
    """The best quality to be had at each latency."""
    (across, best), *rest = sorted(places)
    steps = f"M{across:g} {best:g}"
    for across, down in rest:
        if down < best:
            steps, best = f"{steps}H{across:g}V{down:g}", down
    return f"{steps}H{width:g}"


def _path(parent: Element, steps: str, colour: str, style: str) -> Element:
    return SubElement(parent, "path", {"class": style, "stroke-width": "1.3"}, d=steps, fill="none", stroke=colour)


def _dot(parent: Element, across: float, down: float, standing: str) -> None:
    stroke, fill = _MARKS[standing]
    place = {"cx": f"{across:g}", "cy": f"{down:g}", "class": "dot", "stroke-width": "1.6"}
    SubElement(parent, "circle", place, r="4", fill=fill, stroke=stroke)


def _text(parent: Element, across: float, down: float, words: str, colour: str) -> Element:
    text = SubElement(parent, "text", x=f"{across:g}", y=f"{down:g}", fill=colour)
    text.text = words
    return text


def _xml(root: Element) -> str:
    return _NOT_XML.sub("\N{REPLACEMENT CHARACTER}", tostring(root, encoding="unicode"))
