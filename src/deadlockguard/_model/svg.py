"""A chain of names as inline SVG.

The chain snakes through rows, because labels on a circle collide long before a ring of 100 does
this. The SVG has no ids, styles or scripts, so any number of them can share a page or a notebook.
"""

import html
import math
import unicodedata
from collections.abc import Collection, Sequence
from itertools import pairwise

from deadlockguard._model.text import printable

Point = tuple[float, float]

#: The advance of one character in the font that `svg` sets.
CHARACTER = 7.3
_WIDTH, _MARGIN = 960, 22
_BOX_HEIGHT, _ROW_GAP, _COLUMN_GAP = 28, 24, 28
_LONGEST_LABEL = 28
_MOST_BOXES = 300
_ACTIVITY = 'rx="5" fill="#e8effd" stroke="#5b82d6"'
_RESOURCE = 'rx="14" fill="#fdf3d8" stroke="#c9971c"'
_VICTIM = 'rx="5" fill="#fde4e2" stroke="#d6453d" stroke-width="2.5"'


def escape(text: str) -> str:
    """Make a user's text safe as the content of an element or a quoted attribute."""
    return html.escape(printable(text))


def svg(width: float, height: float, description: str, shapes: Sequence[str]) -> str:
    """Wrap shapes in a picture that shrinks to fit its container."""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="{escape(description)}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" width="{width:.0f}" font-size="12" '
        'font-family="ui-monospace,Menlo,Consolas,monospace" fill="currentColor" '
        f'style="max-width:100%;height:auto;display:block">{"".join(shapes)}</svg>'
    )


def shorten(name: str, room: int = _LONGEST_LABEL) -> str:
    """Cut the middle out of a long name, since names tend to differ at their ends."""
    label = printable(name)
    kept = room // 2
    short = label
    while _cells(short) > room:
        kept -= 1
        short = f"{label[:kept]}…{label[-kept:]}"
    return short


def draw_chain(
    chain: Sequence[str], *, resources: Collection[str] = (), victim: str | None = None
) -> str:
    """Draw each name with an arrow to the next. One that ends where it began is drawn as a ring.

    `resources` are rounded and `victim` is outlined in red.
    """
    if not chain:
        return ""
    ring = len(chain) > 1 and chain[0] == chain[-1]
    names = _abridge(chain[:-1] if ring else chain)
    width = max(_cells(shorten(name)) for name in names) * CHARACTER + 22
    centres = _snake(len(names), width, ring)
    routes = [_straight(start, end, width) for start, end in pairwise(centres)]
    if ring:
        routes.append(_way_back(centres, width))
    held = set(resources)
    shapes = [_arrow(route, name in held) for name, route in zip(names, routes, strict=False)]
    for name, centre in zip(names, centres, strict=True):
        look = _RESOURCE if name in held else _VICTIM if name == victim else _ACTIVITY
        shapes.append(_box(name, centre, width, look))
    right = max(x for x, _ in centres) + width / 2 + 4
    bottom = max(y for route in [centres, *routes] for _, y in route) + _BOX_HEIGHT / 2 + 4
    return svg(right, bottom, " → ".join([*names, *names[:ring]]), shapes)


def _cells(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _abridge(names: Sequence[str]) -> Sequence[str]:
    if len(names) <= _MOST_BOXES:
        return names
    kept = _MOST_BOXES // 2 - 1
    return [*names[:kept], f"… {len(names) - 2 * kept:,} more …", *names[-kept:]]


def _snake(count: int, width: float, ring: bool) -> list[Point]:
    """The centres of the boxes: left to right, then right to left on the row below."""
    columns = int(_WIDTH // (width + _COLUMN_GAP))
    if ring and count > 2:
        columns = min(columns, math.ceil(count / 2))
    centres = []
    for index in range(count):
        row, column = divmod(index, columns)
        if row % 2:
            column = columns - 1 - column
        x = _MARGIN + width / 2 + column * (width + _COLUMN_GAP)
        centres.append((x, 4 + _BOX_HEIGHT / 2 + row * (_BOX_HEIGHT + _ROW_GAP)))
    return centres


def _straight(start: Point, end: Point, width: float) -> list[Point]:
    """The line between the facing sides of two neighbouring boxes."""
    (x1, y1), (x2, y2) = start, end
    dx = math.copysign(width / 2, x2 - x1) if y1 == y2 else 0
    dy = 0 if y1 == y2 else math.copysign(_BOX_HEIGHT / 2, y2 - y1)
    return [(x1 + dx, y1 + dy), (x2 - dx, y2 - dy)]


def _way_back(centres: list[Point], width: float) -> list[Point]:
    """The line that closes a ring, clear of every box."""
    (first_x, first_y), (x, y) = centres[0], centres[-1]
    half = _BOX_HEIGHT / 2
    if y - first_y == _BOX_HEIGHT + _ROW_GAP:
        leave = [(x, y - half)] if x == first_x else [(x - width / 2, y), (first_x, y)]
        return [*leave, (first_x, first_y + half)]
    below = y + half + _ROW_GAP / 2
    return [(x, y + half), (x, below), (3, below), (3, first_y), (_MARGIN, first_y)]


def _arrow(route: list[Point], dashed: bool) -> str:
    (x1, y1), (x2, y2) = route[-2:]
    angle = math.degrees(math.atan2(y2 - y1, x2 - x1))
    points = " ".join(f"{x:.0f},{y:.0f}" for x, y in route)
    dashes = ' stroke-dasharray="4 3"' if dashed else ""
    return (
        f'<polyline points="{points}" fill="none" stroke="#7c8698" stroke-width="1.5"{dashes}/>'
        f'<path d="M0 0l-9-4.5v9z" fill="#7c8698" '
        f'transform="translate({x2:.0f} {y2:.0f})rotate({angle:.0f})"/>'
    )


def _box(name: str, centre: Point, width: float, look: str) -> str:
    x, y = centre
    return (
        f"<g><title>{escape(name)}</title>"
        f'<rect x="{x - width / 2:.0f}" y="{y - _BOX_HEIGHT / 2:.0f}" width="{width:.0f}" '
        f'height="{_BOX_HEIGHT}" {look}/>'
        f'<text x="{x:.0f}" y="{y + 4:.0f}" text-anchor="middle" fill="#1b2333">'
        f"{escape(shorten(name))}</text></g>"
    )
