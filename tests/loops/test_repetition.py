import json
from pathlib import Path

import pytest

from deadlockguard._loops.repetition import Repetition
from tests.loops.talk import prose


def noticed_at(text, piece=7):
    repetition = Repetition()
    pieces = range(0, len(text), piece)
    return next((at for at in pieces if repetition.feed(text[at : at + piece])), None)


@pytest.mark.parametrize("piece", [1, 7, 900])
@pytest.mark.parametrize(
    "one_round", ["the ", "I am sorry for the confusion. Let me try again.\n", "好的我再试一次。"]
)
def test_prose_that_goes_round_is_noticed_soon(one_round, piece):
    assert 2_000 < noticed_at(prose(1) + one_round * 5_000, piece) < 4_500


@pytest.mark.parametrize("one_round", ["\n", "0, ", '{"a": "b"}, ', prose(2, 200) + ". "])
def test_anything_that_goes_round_is_noticed_in_the_end(one_round):
    assert noticed_at(one_round * (20_000 // len(one_round))) is not None


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"| {n} | open | none | n/a |\n" for n in range(3_000)),
        "| yes | yes | no |\n" * 300,
        json.dumps([[0] * 50] * 50),
        json.dumps([{"id": n, "status": "ok"} for n in range(2_000)]),
        Path(json.decoder.__file__).read_text(),
        "".join(f"{prose(n)}\n{prose(0, 40)}\n" for n in range(60)),
    ],
    ids=["table", "equal rows", "zeros", "records", "code", "refrain"],
)
def test_long_regular_output_is_left_alone(text):
    assert noticed_at(text) is None


def test_a_reply_that_leaves_its_rounds_is_progress_again():
    repetition = Repetition()
    assert repetition.feed("again and " * 1_000)
    assert not repetition.feed(prose(3, 100))
