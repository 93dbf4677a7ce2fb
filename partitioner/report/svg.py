"""The graph as a still picture: a column for each repeated module, and a row for each lane."""

from __future__ import annotations

import re
from collections import Counter
from xml.etree import ElementTree

from partitioner.report.data import LANES, Lane, Report
from partitioner.report.exports import COLOURS, FILLS, WAITING, printable, thickness
from partitioner.runtime.spec.errors import format_bytes

COLUMN, ROW, BOX_WIDTH, BOX_HEIGHT, LEFT, TOP = 108, 64, 76, 26, 110, 130
NAME_LENGTH = 16
_REPEATED = re.compile(r".*?\.\d+(?=\.|$)")


def _columns(report: Report) -> list[str]:
    """Each node's."""
    repeated = [_REPEATED.match(node.module) for node in report.nodes]
    return [
        match[0] if match else node.module or "the step" for match, node in zip(repeated, report.nodes, strict=True)
    ]


def to_svg(report: Report) -> bytes:
    names = _columns(report)
    in_forward = (name for name, node in zip(names, report.nodes, strict=True) if node.lane is Lane.FORWARD)
    columns = {name: i for i, name in enumerate(dict.fromkeys([*in_forward, *names]))}
    rows = {lane: i for i, lane in enumerate(sorted({node.lane for node in report.nodes}))}
    cells = [(columns[name], node.lane) for name, node in zip(names, report.nodes, strict=True)]
    width, height = max(720, LEFT + COLUMN * len(columns)), TOP + ROW * len(rows)
    root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    root.attrib |= {"width": str(width), "height": str(height), "font-family": "sans-serif", "font-size": "11"}

    def add(tag: str, text: str = "", title: str = "", **attributes: object) -> None:
        element = ElementTree.SubElement(root, tag, {k.replace("_", "-"): str(v) for k, v in attributes.items()})
        element.text = printable(text)
        if title:
            ElementTree.SubElement(element, "title").text = printable(title)

    def centre(cell: tuple[int, Lane]) -> tuple[int, int]:
        return LEFT + COLUMN * cell[0] + COLUMN // 2, TOP + ROW * rows[cell[1]] + ROW // 2

    add("rect", width=width, height=height, fill="white")
    add("text", report.summary.heading, x=10, y=22, font_size=15, font_weight="bold")
    for i, (name, text) in enumerate(report.summary.rows[:3]):
        add("text", f"{name}: {text}", x=10, y=42 + 15 * i)
    add("text", "Coloured edges are cut: their bytes leave or reach the device.", x=10, y=92, fill="#555")
    for name, column in columns.items():
        short = ".".join(name.split(".")[-2 if name[-1].isdigit() else -1 :])[-NAME_LENGTH:]
        add("text", short, name, x=LEFT + COLUMN * column + COLUMN // 2, y=TOP - 6, text_anchor="middle")
    for lane, row in rows.items():
        add("text", LANES[lane], x=10, y=TOP + ROW * row + ROW // 2 + 4, font_weight="bold")
    flows: Counter[tuple[bool, tuple[int, Lane], tuple[int, Lane]]] = Counter()
    for edge in report.edges:
        if cells[edge.tail] != cells[edge.head]:
            flows[edge.cut, cells[edge.tail], cells[edge.head]] += edge.nbytes
    largest = max((nbytes for (cut, *_), nbytes in flows.items() if cut), default=0)
    for (cut, tail, head), nbytes in sorted(
        flows.items(), key=lambda flow: (flow[0][0], -abs(flow[0][1][0] - flow[0][2][0]))
    ):
        (x1, y1), (x2, y2) = centre(tail), centre(head)
        bend = (BOX_WIDTH * 0.8 if y2 > y1 else -BOX_WIDTH * 0.8) * (abs(y2 - y1) > ROW)
        lift = ROW * 0.6 * (y1 == y2 and abs(x2 - x1) > COLUMN)
        path = f"M{x1} {y1}C{x1 + bend} {y1 - lift} {x2 + bend} {y2 - lift} {x2} {y2}"
        colour = COLOURS[max(tail[1], head[1]).side] if cut else "#b0b0b0" if abs(x2 - x1) <= COLUMN else "#f0f0f0"
        add(
            "path",
            "",
            format_bytes(nbytes),
            d=path,
            fill="none",
            stroke=colour,
            stroke_width=thickness(nbytes * cut, largest),
        )
    for cell, count in Counter(cells).items():
        (x, y), side, waiting = centre(cell), cell[1].side, cell[1] in WAITING
        box = {"x": x - BOX_WIDTH // 2, "y": y - BOX_HEIGHT // 2, "width": BOX_WIDTH, "height": BOX_HEIGHT}
        add("rect", "", "", **box, rx=13 if waiting else 3, fill=FILLS[side], stroke=COLOURS[side])
        add("text", f"{count} {'tensor' if waiting else 'op'}{'s' * (count > 1)}", x=x, y=y + 4, text_anchor="middle")
    picture: bytes = ElementTree.tostring(root, "utf-8")
    return picture
