"""The rule on its own: each case is forty laps of one call."""

import json
import random
import tracemalloc
import uuid

import pytest

from deadlockguard._loops.rule import Call, CallMemory, StaleCount
from tests.loops.talk import NAMES, prose

LAPS = 40


def count(call, task="", laps=LAPS):
    memory, stale = CallMemory(), StaleCount()
    memory.set_task(task)
    for n in range(laps):
        stale.add(memory.judge([call(n)]))
    return stale


def shuffled(n, items):
    return random.Random(n).sample(items, len(items))


def hits(n):
    found = [{"text": prose(k, 5), "score": random.Random(n + k).random()} for k in range(5)]
    return {"results": shuffled(n, found), "response_time": n / 7, "request_id": str(uuid.uuid4())}


STALE = {
    "the same call": lambda n: Call("tide", {"port": "Brest"}, "At six."),
    "a timing": lambda n: Call("test", {}, f"3 passed in 0.{n}s"),
    "an address": lambda n: Call("get", {}, f"<Row at 0x7f00{n:04x}>"),
    "scores and order": lambda n: Call("search", {"q": "a"}, hits(n)),
    "a ranked list": lambda n: Call(
        "top", {}, "\n".join(f"{k}. {name}" for k, name in enumerate(shuffled(n, NAMES)))
    ),
    "a failure's numbers": lambda n: Call("get", {"id": n}, f"Error 5{n}, ref {uuid.uuid4()}"),
    "a marked failure": lambda n: Call("get", {"id": n}, f"Nein {n}", failed=True),
    "an echoed query": lambda n: Call("find", {"q": prose(n, 2)}, f"No matches for {prose(n, 2)}"),
    "an empty list": lambda n: Call("search", {"q": prose(n, 2)}, []),
    "empty results": lambda n: Call("search", {"q": n}, {"results": [], "took": n}),
    "a text that it has had": lambda n: Call("search", {"q": prose(n, 2)}, prose(99, 30)),
    "a search that gives None": lambda n: Call("find_user", {"name": prose(n, 1)}, None),
    "a word that may be a status": lambda n: Call("search", {}, "Trail running shoes, $80"),
    "the same hits for a new query": lambda n: Call(
        "search", {"q": prose(n, 2)}, {"query": prose(n, 2), "results": [prose(99, 30)]}
    ),
    "a failing write": lambda n: Call("save", {"row": n}, "Permission denied"),
}
SUSPECT = {
    "a fresh id": lambda n: Call("save", {"fact": "a"}, f"Saved memory {uuid.uuid4()}"),
    "a number": lambda n: Call("next", {}, {"request_id": 1000 + n, "status": "approved"}),
    "a time": lambda n: Call("next", {}, {"last_updated_at": f"2026-03-01T10:{n:02}:00Z"}),
    "a time of day": lambda n: Call("next", {}, {"time": f"10:{n:02}"}),
    "a board": lambda n: Call("move", {"to": "up"}, shuffled(n, list(range(16)))),
    "a round counter": lambda n: Call("ask", {"task": f"Redo it, attempt {n}"}, "done"),
    "silence": lambda n: Call("shell", {"command": f"mkdir d{n}"}, ""),
}
PROGRESS = {
    "bulk writes": lambda n: Call("close", {"id": n}, "ok"),
    "writes without a result": lambda n: Call("ship", {"id": n}, None),
    "silent writes": lambda n: Call("write_file", {"path": n}, ""),
    "a long acknowledgement": lambda n: Call("sendMail", {"to": n}, prose(0, 40)),
    "an echo that sounds bad": lambda n: Call(
        "file", {"title": f"Error {n}"}, f"Filed the ticket Error {n}"
    ),
    "a check that passes": lambda n: Call("review", {"file": n}, "No security issues found"),
    "a list of no faults": lambda n: Call("lint_file", {"file": n}, []),
    "a wordy success": lambda n: Call("do", {"row": n}, f"Successfully done. {prose(0, 30)}"),
    "no errors": lambda n: Call("validate", {"row": n}, {"valid": True, "errors": []}),
    "jobs that are queued": lambda n: Call("start", {"job": n}, "queued"),
    "paging": lambda n: Call("page", {"n": n}, [{"id": 10 * n + k} for k in range(10)]),
    "paging through a log": lambda n: Call(
        "log", {"page": n}, "".join(f"ERROR lost order {20 * n + k}\n" for k in range(20))
    ),
    "a job that gets on": lambda n: Call("job", {"id": 1}, f"Still running, {n}% done"),
    "statements": lambda n: Call("sql", {"q": f"INSERT INTO t VALUES ({n})"}, {"rows": []}),
    "a queue": lambda n: Call("next", {}, prose(n)),
    "the middle of a huge text": lambda n: Call("get", {"n": n}, f"{'a ' * 30_000}{n}" * 2),
}
POLLING = {
    "pending": lambda n: Call("job", {"id": 1}, {"status": "PENDING"}),
    "a time": lambda n: Call("job", {"id": 1}, f"Still running at 10:{n:02}, 40% done"),
    "a status": lambda n: Call("job", {"id": 1}, "Job 1: running"),
    "a sentence": lambda n: Call("job", {"id": 1}, "The export has not finished yet."),
    "seen asleep": lambda n: Call("inbox", {}, [], slept=True),
    "a tool that waits": lambda n: Call("wait", {"seconds": n}, f"Waited {n} seconds"),
}


@pytest.mark.parametrize("call", STALE.values(), ids=STALE)
def test_stale_laps(call):
    assert count(call).stale == LAPS


@pytest.mark.parametrize("call", SUSPECT.values(), ids=SUSPECT)
def test_suspect_laps_are_never_proof(call):
    laps = count(call)
    assert (laps.stale, laps.suspect) == (1, LAPS)


@pytest.mark.parametrize("call", PROGRESS.values(), ids=PROGRESS)
def test_progress(call):
    laps = count(call)
    assert (laps.suspect, laps.last) == (1, "progress")


@pytest.mark.parametrize("call", POLLING.values(), ids=POLLING)
def test_polling(call):
    laps = count(call)
    assert (laps.suspect, laps.last) == (1, "polling")


def test_calls_between_polls_are_part_of_the_wait():
    calls = [Call("sleep", {}, "ok"), Call("inbox", {}, []), Call("spam", {}, [])]
    assert count(lambda n: calls[n % 3]).stale <= 3


def test_empty_results_for_the_items_of_a_given_list_are_a_batch():
    names = [prose(n, 1) for n in range(LAPS)]

    def screen(n):
        return Call("screen", {"name": names[n], "list": "sanctions"}, "No matches")

    assert count(screen, task=f"Screen {names}").suspect == 1
    assert count(lambda n: screen(n - 1) if n else Call("all", {}, json.dumps(names))).suspect == 1
    assert count(screen, task="Find somebody on the sanctions list.").stale >= LAPS - 1


@pytest.mark.parametrize("separator", [", ", "\n- ", '", "'])
@pytest.mark.parametrize(
    "forms",
    [
        ["{} sanctions"],
        ["is {} sanctioned", "{} sanctions list", "sanctions against {}"],
        ["select * from sanctions where name = '{}'"],
        ["https://example.com/sanctions/{}.json"],
    ],
)
def test_a_listed_item_may_stand_within_an_argument(forms, separator):
    names = [prose(n, 1).title() for n in range(LAPS)]
    listed = separator.join(f"{name} Ltd" for name in names)

    def screen(n):
        return Call("search", {"query": forms[n % len(forms)].format(names[n].lower())}, "[]")

    assert count(screen, task=f"Screen these: {listed}").suspect == 1
    assert count(lambda n: screen(n - 1) if n else Call("all", {}, listed)).suspect == 1
    assert count(screen, task=f"Find {' or '.join(names)}.").stale >= LAPS - 1


def test_a_search_that_only_now_and_then_names_a_listed_word_is_a_loop():
    names = [prose(n, 1) for n in range(LAPS)]

    def search(n):
        return Call("search", {"query": f"about {names[n] if n % 5 == 0 else n}"}, "[]")

    assert count(search, task=", ".join(names)).stale >= LAPS - 1


def test_news_in_one_call_of_a_lap_is_progress():
    memory = CallMemory()
    laps = [[Call("same", {}, "x"), Call("page", {"n": n}, n)] for n in range(3)]
    assert {memory.judge(lap).kind for lap in laps} == {"progress"}


def test_the_counts_fall_with_progress():
    laps = count(lambda n: Call("a", {"n": max(n, 9)}, "ok"), laps=13)
    assert (laps.stale, laps.suspect) == (4, 7)


def test_two_unchanging_calls_for_each_new_one_are_never_proof():
    def call(n):
        return [Call("turn", {}, "ok"), Call("focus", {}, "ok"), Call("read", {}, prose(n))][n % 3]

    assert count(call, laps=300).stale == 1


def test_the_cause_names_the_tool_and_holds_no_data():
    laps = count(lambda n: Call("search", {"q": "secret"}, "Error: secret"), laps=12)
    assert laps.describe("billing") == "billing called search 12 times and got the same error"
    assert laps.ends_in_loop


def test_memory_is_bounded():
    memory, sizes, words = CallMemory(), [], [prose(n, 60) for n in range(1_800)]
    tracemalloc.start()
    for n in range(1_800):
        memory.judge([Call("read", {"n": n}, f"{n} {words[n]}")])
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(sizes[1_200:]) < 1.2 * max(sizes[:1_200])
