import json
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest
from huggingface_hub import snapshot_download
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, messages_to_dict

import deadlockguard as dg
from deadlockguard._loops import embeddings
from deadlockguard._scan.records import BadInput
from tests.loops.talk import ASKS, NAMES, REPLIES, dialogue, prose, said

OBJECTIVE = "Write a market analysis of electric vehicle sales in Europe."
ON_COURSE = [
    said("user", OBJECTIVE),
    said("analyst", "Electric vehicle sales in Europe grew fastest in Norway and Sweden."),
    said("writer", "I am drafting the market analysis of electric vehicle sales now."),
]
BAKING = [
    "Sourdough needs a lively starter, strong flour and plenty of patience.",
    "Knead gently, then let the dough rest overnight somewhere cool.",
    "Bake the loaf under a lid so that steam keeps its crust soft.",
]
REPORT = prose("report", 60)


@pytest.fixture(params=["lexical", "semantic"])
def semantic(request):
    return request.param == "semantic" and request.getfixturevalue("model")


LOOPS = {
    "exact": dialogue(["Send the scope."] * 4, ["Send the data."] * 4),
    "alone": [said("researcher", "Let me think about it.")] * 5,
    "round counter": dialogue(
        [f"Round {n}: send the scope." for n in range(5)],
        [f"10:00:{n:02} Send the data first (attempt {n})." for n in range(5)],
    ),
    "reworded search": dialogue(
        [f'search({{"q": "founder of the Acme company {name}"}})' for name in NAMES[:5]],
        ["No results"] * 5,
    ),
    "undoing": dialogue([f"{REPORT} colour"] * 4, [f"{REPORT} color"] * 4),
    "documents": dialogue([prose(1, 4000)] * 3, [prose(2, 4000)] * 3),
    "reshuffled documents": [
        said("researcher", f"{prose(1, n)} {prose(2, 4000)} {prose(1, 9 - n)}") for n in (9, 2, 5)
    ],
    "recovers later": dialogue(["Send the scope."] * 4 + [prose(1)], ["No."] * 4 + [prose(2)]),
}
HEALTHY = {
    "paging": dialogue(
        [f"Fetch page {n} of the results." for n in range(30)],
        [f"Here is page {n} of the results." for n in range(30)],
    ),
    "next page": dialogue(["Next page, please."] * 30, map(prose, range(30))),
    "one tool, many ids": dialogue(
        [f'close({{"ticket": "T-{n}"}})' for n in range(30)], ["ok"] * 30
    ),
    "missing ids": dialogue([f"get(id={n})" for n in range(30)], ["Error: not found"] * 30),
    "one tool, many names": dialogue(
        [f'send({{"to": "{name}", "body": "{prose(0)}"}})' for name in NAMES], ["Sent."] * 12
    ),
    "progress": dialogue(["Is it done?"] * 19, [f"Running, {n}% done" for n in range(5, 100, 5)]),
    "refinement": dialogue(
        [f"{REPORT} {prose('more', 5 * n)}" for n in range(20)],
        [f"Please expand the section on {prose(n, 1)}." for n in range(20)],
    ),
    "a list": dialogue(
        [f"Check the opening hours of {', '.join(NAMES[n:])}." for n in range(9)],
        [f"{name} is open." for name in NAMES[:9]],
    ),
    "heartbeats": [said("a", REPORT, blocked_on="b"), said("b", prose(1), "done")] * 6,
    "nothing": [],
}


@pytest.mark.parametrize("entries", LOOPS.values(), ids=LOOPS)
def test_a_loop_is_found(entries, semantic):
    verdict = dg.scan(entries, semantic=semantic)
    assert {finding.kind for finding in verdict.findings} == {"loop"}
    assert "researcher" in verdict.culprit_agents


@pytest.mark.parametrize("entries", HEALTHY.values(), ids=HEALTHY)
def test_progress_is_normal(entries, semantic):
    result = dg.scan(entries, semantic=semantic).to_dict()
    assert (result["status"], result["findings"]) == ("NORMAL", [])
    assert result["correction_instruction"] is None


def test_reworded_talk_needs_the_model(model):
    entries = dialogue(ASKS, REPLIES)
    assert dg.scan(entries, semantic=False).status == "NORMAL"
    assert set(dg.scan(entries).culprit_agents) == {"researcher", "reviewer"}


def test_only_the_stuck_agent_of_a_team_is_named():
    entries = [
        said(agent, REPORT if agent == "b" else prose(f"{agent}{n}"))
        for n in range(4)
        for agent in "abc"
    ]
    (finding,) = dg.scan(entries, semantic=False).findings
    assert (finding.agents, finding.turns) == (["b"], [2, 5, 8, 11])


def test_wait_cycles_are_among_the_latest_heartbeats():
    entries = [
        said("a", "", blocked_on="b"),
        {"agent_id": "b", "blocked_on": ["free", "c"]},
        said("c", None, blocked_on="a"),
        said("bystander", "", blocked_on="a"),
    ]
    result = dg.scan(entries, semantic=False).to_dict()
    assert result["findings"] == [
        {
            "kind": "wait_cycle",
            "agents": ["a", "b", "c"],
            "turns": [1, 2, 3],
            "message": "Wait cycle: a → b → c → a",
        }
    ]
    assert result["correction_instruction"]["target_agents"] == ["a", "b", "c"]
    assert result["correction_instruction"]["action"] == "FORCE_RESET_CONTEXT_AND_CONVERGE"
    assert dg.scan([*entries, said("c", "Done.")], semantic=False).status == "NORMAL"


@pytest.mark.parametrize("state", ["looping", "Stuck", "repeating", "contradicting"])
def test_only_the_latest_state_counts(state):
    entries = [said("a", "one", state), said("b", "two", state), said("a", "three")]
    assert dg.scan(entries, semantic=False).culprit_agents == ["b"]


def test_an_agent_that_leaves_the_objective_and_stays_away_diverges(semantic):
    away = [said("writer", text) for text in BAKING]
    verdict = dg.scan(ON_COURSE + away, semantic=semantic)
    assert (verdict.divergence_detected, verdict.culprit_agents) == (True, ["writer"])
    assert dg.scan(ON_COURSE + away + ON_COURSE[2:], semantic=semantic).status == "NORMAL"
    given = [said("user", "Hello."), *ON_COURSE[1:], *away]
    assert dg.scan(given, objective=OBJECTIVE, semantic=semantic).divergence_detected


def test_a_specialist_does_not_diverge(semantic):
    entries = ON_COURSE + [said("baker", text) for text in BAKING]
    assert dg.scan(entries, semantic=semantic).status == "NORMAL"


def test_the_matrix_has_all_pairs_and_past_fifty_agents_only_neighbours(semantic):
    few = [said("a", REPORT), said("b", BAKING[0]), said("c", REPORT)]
    matrix = dg.scan(few, semantic=semantic).similarity_matrix
    assert list(matrix) == ["a-b", "a-c", "b-c"]
    assert matrix["a-c"] == 1 > matrix["a-b"]
    many = [said(f"x{n}", prose(n // 2)) for n in range(60)]
    matrix = dg.scan(many, semantic=semantic).similarity_matrix
    assert matrix == {f"x{n}-x{n + 1}": 1 for n in range(0, 60, 2)}


def chat(arguments):
    yield HumanMessage("Find the order.")
    for n in range(5):
        yield AIMessage("", tool_calls=[{"name": "find", "args": arguments(n), "id": f"c{n}"}])
        yield ToolMessage("nothing", tool_call_id=f"c{n}", name="find")


def as_openai(messages):
    from langchain_core.messages import convert_to_openai_messages

    return [{"role": "system", "content": "Be brief."}, *convert_to_openai_messages(messages)]


@pytest.mark.parametrize(
    "form",
    [
        list,
        as_openai,
        messages_to_dict,
        lambda messages: {"messages": messages},
        lambda messages: map(dumpd, messages),
        lambda messages: [message.model_dump() for message in messages],
    ],
)
def test_messages_are_read_in_every_form(form):
    (finding,) = dg.scan(form(list(chat(lambda n: {"id": 1}))), semantic=False).findings
    assert finding.agents in (["ai"], ["assistant"])
    assert "called find 5 times" in finding.message
    assert dg.scan(form(list(chat(lambda n: {"id": n}))), semantic=False).status == "NORMAL"


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (7, "not 7"),
        ({"output": "x"}, '"agent_id"'),
        ({"agent_id": "a"}, '"output"'),
        (said(None, "x"), '"agent_id" must be a name'),
        (said("a", "x", state=3), '"state" must be a string'),
        (said("a", "x", blocked_on=[{}]), '"blocked_on" must be a name'),
        ({"role": "assistant", "tool_calls": [1]}, "tool call"),
    ],
)
def test_a_bad_entry_is_named_with_its_cause(entry, cause):
    with pytest.raises(BadInput, match=f"entry 2: .*{cause}"):
        dg.scan([said("a", "fine"), entry], semantic=False)


def test_an_endless_stream_is_incomplete():
    def entries():
        while True:
            yield said("a", prose(time.monotonic()))

    verdict = dg.scan(entries(), semantic=False, budget=0.2)
    assert verdict.status == "INCOMPLETE"
    assert "left unread" in str(verdict)


def test_a_late_scan_skims_long_turns_to_reach_the_end(monkeypatch):
    def entries():
        monkeypatch.setattr("deadlockguard._scan.progress.time", Mock(monotonic=lambda: late))
        yield from LOOPS["documents"]

    late = time.monotonic() + 60
    verdict = dg.scan(entries(), semantic=False, budget=100)
    assert (verdict.status, verdict.coverage.turns_skimmed) == ("DEADLOCK_DETECTED", 6)


def test_a_stuck_model_is_left_behind_and_the_verdict_says_so(never):
    class Stuck:
        def embed_documents(self, texts):
            never.wait()

    verdict = dg.scan(dialogue(ASKS, REPLIES) + LOOPS["exact"], semantic=Stuck(), budget=1)
    assert verdict.status == "DEADLOCK_DETECTED"
    assert verdict.coverage.turns_unembedded > 0
    assert "unembedded" in str(verdict)


def test_any_embeddings_can_replace_the_model():
    class AllAlike:
        def embed_documents(self, texts):
            return [[1, 2]] * len(texts)

    verdict = dg.scan(dialogue(ASKS, REPLIES), semantic=AllAlike())
    assert (verdict.status, verdict.coverage.model) == ("DEADLOCK_DETECTED", "AllAlike")


def test_a_model_loads_from_a_folder(model, tmp_path):
    folder = snapshot_download(model, allow_patterns="tokenizer.json", local_files_only=True)
    assert dg.scan(dialogue(ASKS, REPLIES), semantic=folder).status == "DEADLOCK_DETECTED"
    with pytest.raises(embeddings.ModelError, match=r"model\.onnx"):
        dg.scan([], semantic=tmp_path)


def test_without_the_extra_the_verdict_says_so(monkeypatch):
    monkeypatch.setattr(embeddings, "is_installed", lambda: False)
    verdict = dg.scan(LOOPS["exact"])
    assert (verdict.status, verdict.coverage.detector) == ("DEADLOCK_DETECTED", "lexical")
    assert "deadlockguard[semantic]" in str(verdict)
    with pytest.raises(embeddings.ModelError):
        dg.scan([], semantic=True)


def test_a_scan_imports_no_framework():
    code = (
        "import sys, deadlockguard as dg; dg.scan([{'role': 'user', 'content': 'hi'}], "
        "semantic=False); import json; print(json.dumps(list(sys.modules)))"
    )
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"langchain_core", "langgraph", "crewai", "onnxruntime", "networkx"} & set(modules)
