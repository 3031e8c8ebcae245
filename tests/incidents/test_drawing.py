from itertools import pairwise
from xml.etree import ElementTree

import pytest
from IPython.core.formatters import DisplayFormatter

from deadlockguard._model.incident import Party
from deadlockguard._model.svg import draw_chain
from tests.incidents.samples import deadlock, everywhere


def boxes(picture):
    """Each box's full name, and its left, top, right and bottom."""
    found = {}
    for title, rect, _ in picture.iterfind(".//{*}g"):
        x, y, width, height = (int(rect.get(key)) for key in ("x", "y", "width", "height"))
        found[title.text] = (x, y, x + width, y + height)
    return found


def routes(picture):
    return [
        [tuple(map(int, point.split(","))) for point in line.get("points").split()]
        for line in picture.iterfind(".//{*}polyline")
    ]


def touched(places, start, end, slack):
    """The names of the boxes within `slack` of a level or upright line."""
    (x1, x2), (y1, y2) = map(sorted, zip(start, end, strict=True))
    return [
        name
        for name, (left, top, right, bottom) in places.items()
        if left - slack <= x2 and x1 <= right + slack and top - slack <= y2 and y1 <= bottom + slack
    ]


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("stem", ["n", "a rather long name for an agent to go by "])
def test_arrows_join_the_right_boxes_and_cross_none(closed, stem):
    for count in [*range(1, 32), 200]:
        names = [f"{stem}{i}" for i in range(count)]
        chain = names + names[:closed]
        picture = ElementTree.fromstring(draw_chain(chain))
        places, lines = boxes(picture), routes(picture)
        assert list(places) == names
        ends = [[touched(places, p, p, 2) for p in (line[0], line[-1])] for line in lines]
        assert ends == [[[a], [b]] for a, b in pairwise(chain)]
        assert not any(touched(places, *part, -2) for line in lines for part in pairwise(line))


def test_activities_with_one_name_stay_apart():
    picture = ElementTree.fromstring(draw_chain(["worker", "a", "worker", "b", "worker"]))
    assert [text.text for text in picture.iterfind(".//{*}text")] == ["worker", "a", "worker", "b"]


def test_a_huge_chain_is_abridged_and_an_empty_one_is_blank():
    assert "… 9,702 more …" in draw_chain([str(i) for i in range(10_000)])
    assert draw_chain([]) == ""


def in_a_notebook(incident):
    return ElementTree.fromstring(DisplayFormatter().format(incident)[0]["text/html"])


def test_an_incident_draws_itself_with_the_waits_that_are_off_its_chain():
    incident = deadlock()
    incident.parties.append(Party("auditor", ["db"], "api"))
    cell = in_a_notebook(incident)
    assert [list(boxes(picture)) for picture in cell.iterfind("{*}svg")] == [
        ["analyst", "db", "executor", "api"],
        ["db", "auditor", "api"],
    ]
    assert cell.findtext("pre") == str(incident)


def test_markup_stays_text_in_a_notebook():
    def tags(text):
        return [element.tag for element in in_a_notebook(everywhere(text)).iter()]

    assert tags('"><b>&\0') == tags("plain")
