import json

import pytest

import deadlockguard as dg
from tests.loops.talk import NAMES, prose
from tests.scan.recordings import HEALTHY, LOOP, history


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def with_tool_role(laps):
    return history(laps)[-1]


def with_user_role(laps):
    messages = with_tool_role(laps)
    return [user(m["content"][0]["text"]) if m["role"] == "tool" else m for m in messages]


def written(call, result="{result}"):
    def form(laps):
        yield user("Find my orders.")
        for n, (arguments, output) in enumerate(laps):
            yield assistant(f"{prose(n, 8)}\n{call.format(json.dumps(arguments), result=output)}")
            if result is not None:
                yield user(result.format(result=output))

    return form


def with_agent_ids(laps):
    for arguments, result in laps:
        yield {"agent_id": "assistant", "output": f"get_order({json.dumps(arguments)})"}
        yield {"agent_id": "tool", "output": result}


FORMS = {
    "tool role": with_tool_role,
    "user role": with_user_role,
    "code block": written("```bash\norders {}\n```"),
    "function": written("get_order({})"),
    "XML": written("<function=get_order>\n<parameter=order>{}</parameter>\n</function>"),
    "ReAct": written("Action: get_order\nAction Input: {}", "Observation: {result}"),
    "CrewAI": written("Action: get_order\nAction Input: {}\nObservation: {result}", None),
    "agent ids": with_agent_ids,
}
CYCLE = [({"query": name}, prose(name)) for name in NAMES[:6]]
STUCK = {
    "three identical laps at the end": HEALTHY + LOOP[:3],
    "two calls in turn at the end": CYCLE[:2] * 3,
    "six calls eight times": CYCLE * 8,
    "a long loop that recovers": LOOP * 3 + HEALTHY,
    "a timing in the result": [({"a": 1}, f"3 rows in {n} ms") for n in range(10)],
}
WORKING = {
    "the same OK after different commands": [({"run": name}, "OK") for name in NAMES],
    "polling": [({"job": 1}, "The job is still running.")] * 20,
    "a second try": HEALTHY + LOOP[:2],
    "paging": [({"page": "next"}, prose(n)) for n in range(20)],
}


def status(entries):
    return dg.scan(entries, semantic=False).status


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_one_rule_holds_wherever_the_results_come(form):
    assert [name for name, laps in STUCK.items() if status(form(laps)) == "NORMAL"] == []
    assert [name for name, laps in WORKING.items() if status(form(laps)) != "NORMAL"] == []


def test_a_short_loop_that_recovers_is_normal():
    assert status(with_tool_role(LOOP + HEALTHY)) == "NORMAL"


def test_refused_calls_in_agent_id_entries_are_a_loop_unless_the_agent_gets_out():
    other = [({"page": name}, prose(name)) for name in NAMES[:5]]
    assert status(with_agent_ids(LOOP[:4] + other[:2])) == "DEADLOCK_DETECTED"
    assert status(with_agent_ids(LOOP[:4] + other)) == "NORMAL"


def test_no_results_from_a_write_is_no_refusal():
    statements = [({"sql": f"CREATE INDEX ON {name} (id)"}, "No results") for name in NAMES]
    assert status(with_agent_ids(statements)) == "NORMAL"


def test_to_give_up_after_three_tries_is_normal():
    answer = assistant("I could not find that order.")
    assert status([*with_tool_role(LOOP[:3]), answer]) == "NORMAL"
    assert status([*with_tool_role(LOOP[:4]), answer]) == "DEADLOCK_DETECTED"


def test_silent_commands_that_lead_to_an_answer_are_normal():
    silent = [({"run": f"touch {prose(n, 1)}"}, "") for n in range(20)]
    assert status([*with_tool_role(silent), assistant("The files are there.")]) == "NORMAL"


def test_each_question_may_look_the_same_things_up_again():
    lookups = with_tool_role(CYCLE)[1:]
    chat = [[user(prose(n)), *lookups, assistant(prose(f"a{n}"))] for n in range(10)]
    assert status(message for turn in chat for message in turn) == "NORMAL"


def with_crewai_s_note(form, laps, task="Find my orders."):
    yield user(task)
    for message in form(laps):
        if message["role"] not in ("system", "user"):
            yield message
        if message["role"] == "tool" or "Observation:" in str(message.get("content")):
            yield user(
                "Analyze the tool result. If requirements are met, provide the Final Answer. "
                "Otherwise, call the next tool. Deliver only the answer without meta-commentary."
            )


@pytest.mark.parametrize("form", ["tool role", "CrewAI"])
class TestANoteAfterEachResult:
    @pytest.mark.parametrize("laps", [WORKING["polling"][:5] + HEALTHY, LOOP[:5] + HEALTHY])
    def test_it_is_no_loop_of_talk(self, form, laps):
        assert status(with_crewai_s_note(FORMS[form], laps)) == "NORMAL"

    def test_it_does_not_replace_the_task_that_lists_a_batch(self, form):
        laps = [({"query": name}, "No results found.") for name in NAMES]
        task = f"Screen these: {', '.join(NAMES)}."
        assert status(with_crewai_s_note(FORMS[form], laps, task)) == "NORMAL"

    def test_a_loop_is_blamed_on_the_caller_alone(self, form):
        verdict = dg.scan(with_crewai_s_note(FORMS[form], LOOP), semantic=False)
        assert [finding.agents for finding in verdict.findings] == [["assistant"]]


def test_a_person_may_change_the_subject():
    chat = [
        user("Write a market analysis of electric vehicle sales in Europe."),
        assistant("Electric vehicle sales in Europe grew fastest in Norway."),
        user("How do I start a sourdough loaf?"),
        assistant("Sourdough needs a lively starter, strong flour and patience."),
        user("And after that?"),
        assistant("Knead gently, then let the dough rest overnight somewhere cool."),
        user("Then?"),
        assistant("Bake the loaf under a lid so that steam keeps its crust soft."),
    ]
    assert status(chat) == "NORMAL"


def test_parallel_calls_are_matched_to_their_results_by_id():
    def lap(n):
        calls = [{"id": f"{k}{n}", "name": "read", "args": {"file": k}} for k in "ab"]
        results = [{"role": "tool", "tool_call_id": f"{k}{n}", "content": prose(k)} for k in "ab"]
        return [{"type": "ai", "tool_calls": calls}, *results[:: 1 if n % 2 else -1]]

    (finding,) = dg.scan([m for n in range(3) for m in lap(n)], semantic=False).findings
    assert (finding.agents, finding.turns) == (["ai"], [1, 4, 7])


def test_half_an_emoji_is_embedded_like_any_text(model):
    entries = [user("hello there \ud83d"), assistant("a truncated emoji \ud83d")]
    assert dg.scan(entries, semantic=model).coverage.turns_embedded == 2
