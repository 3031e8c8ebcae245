import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deadlockguard import clauses
from deadlockguard._static.prompts import lint_prompts

PAIR = {
    "reviewer": "Be strict. Do not approve until you have the sources.",
    "researcher": "Wait for approval before you gather sources. Cite in full.",
}


def rings(prompts):
    return [finding.nodes for finding in lint_prompts(prompts).findings]


def test_a_finding_warns_quotes_each_edge_and_proposes_the_mends():
    report = lint_prompts(PAIR)
    [finding] = report.warnings
    assert report.passed
    assert (finding.rule, finding.nodes) == ("prompt-wait-cycle", ["reviewer", "researcher"])
    assert finding.message == (
        "Prompts tell agents to wait for each other: reviewer → researcher → reviewer. "
        'reviewer waits for researcher ("Do not approve until you have the sources."); '
        'researcher waits for reviewer ("Wait for approval before you gather sources.").'
    )
    assert all(f"{name}()" in finding.fix for name in clauses.__all__)


def test_each_ring_is_reported_in_order_without_those_downstream():
    prompts = {
        "clerk": "Wait for north.",
        "north": "Wait for south.",
        "east": "Wait for north.",
        "south": "Wait for east.",
        "left": "Wait for north and right.",
        "right": "Wait for left.",
    }
    assert rings(prompts) == [["north", "south", "east"], ["left", "right"]]


@pytest.mark.parametrize(
    "prompts", [{}, {"solo": "Wait for solo."}, {"": "", " ": " "}, {"a": "Wait for.", "b": "{"}]
)
def test_a_team_with_nothing_to_wait_for_is_clean(prompts):
    assert rings(prompts) == []


@pytest.mark.parametrize(
    ("prompts", "llm", "cause"),
    [
        (["a", "b"], None, "not be a list"),
        ({"a": None}, None, "'a' maps to a NoneType"),
        (PAIR, "some-model", "LangChain chat model, not a str"),
    ],
)
def test_bad_input_names_its_cause(prompts, llm, cause):
    with pytest.raises(TypeError, match=cause):
        lint_prompts(prompts, llm=llm)


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_byte_order_mark_and_line_ends_change_nothing(newline):
    prompts = {"north": "- Wait for south\n- Report", "south": "Wait for\nnorth\n\nReport"}
    saved = {agent: "\ufeff" + text.replace("\n", newline) for agent, text in prompts.items()}
    assert rings(prompts)
    assert lint_prompts(saved) == lint_prompts(prompts)


def test_control_characters_are_spelled_out_when_printed():
    report = lint_prompts({"north": "Wait for south \x1b[2J.", "south": "Wait for north."})
    assert "\\x1b[2J" in str(report)


@pytest.mark.parametrize(
    "clause",
    [
        clauses.go_first(),
        clauses.declared_guess(),
        clauses.deadline(),
        clauses.deadline("90 seconds", "use yesterday's figures"),
        clauses.deadline("the agreed time", "ask the desk what to do"),
        clauses.through_manager(),
        clauses.through_manager("reviewer"),
    ],
)
@pytest.mark.parametrize("agent", PAIR)
@pytest.mark.parametrize("layout", ["{0} {1}", "{1}\n\n{0}", "{0}" + " Be kind." * 40 + "\n{1}"])
def test_any_clause_anywhere_in_one_prompt_clears_the_ring(clause, agent, layout):
    assert rings({**PAIR, agent: layout.format(PAIR[agent], "")})
    assert not rings({**PAIR, agent: layout.format(PAIR[agent], clause)})


def test_a_clause_outside_the_ring_clears_nothing():
    assert rings({**PAIR, "clerk": clauses.go_first()})


def test_a_ring_of_thousands_is_found():
    size = 2000
    prompts = {f"w_{n}": f"Wait for w_{(n + 1) % size}." for n in range(size)}
    assert rings(prompts) == [list(prompts)]


@pytest.mark.parametrize("noise", ["x", " ", "{", '"a b ', "never hold only if ", "Be kind. "])
def test_a_wait_is_found_after_a_long_run_of_anything(noise):
    north = noise * (20_000 // len(noise)) + "\n\nWait for south."
    assert rings({"north": north, "south": "Wait for north."}) == [["north", "south"]]


PIECES = ["wait for", "until", "not", "only", "before", "if", "it", "then", "north", "south"]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from([*PIECES, *',.:"\n'])), min_size=2, max_size=2))
def test_any_text_gives_a_report_that_quotes_only_the_prompts(texts):
    prompts = {"north": "Wait for south. " + " ".join(texts[0]), "south": " ".join(texts[1])}
    for finding in lint_prompts(prompts).findings:
        quote = finding.message.split('south waits for north ("')[1].split('"); north')[0]
        assert quote.removesuffix('").') in " ".join(prompts["south"].split())


def test_ordinary_prompts_load_neither_the_reader_nor_networkx():
    code = (
        "import sys; from deadlockguard._static.prompts import lint_prompts;"
        "lint_prompts({'a': 'Write.', 'b': 'Edit.'});"
        "assert not {'networkx', 'deadlockguard._static.prompts.waits'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_ring_has_a_chain_like_any_other_cycle():
    report = lint_prompts({"writer": "Wait for the editor.", "editor": "Wait for the writer."})
    assert report.warnings[0].chain == ["writer", "editor", "writer"]
