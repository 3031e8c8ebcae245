"""How waits are worded. The labels are model-labelled."""

import pytest

from deadlockguard._static.prompts import lint_prompts

# The editor really does wait, so the writer's wording alone decides whether there is a ring.
EDITOR = "You write the brief. Do not write it until the writer has written the article."


def ring(**prompts):
    findings = lint_prompts(prompts).findings
    return findings[0].nodes if findings else None


def writer_waits(wording):
    return ring(writer=f"Write the article. {wording}", editor=EDITOR) == ["writer", "editor"]


@pytest.mark.parametrize(
    "wording",
    [
        "Wait for the editor.",
        "Await the editor's brief before you write.",
        "Wait until the editor has sent the brief.",
        "Hold off until you hear from the editor.",
        "Your work is blocked on the editor.",
        "Pause all work pending the editor's brief.",
        "Don’t start until the editor sends the brief.",
        "Write nothing without the editor's brief.",
        "Never begin unless the editor has approved.",
        "Do not freeze anything until the editor has approved.",
        "Until the editor answers, do nothing.",
        "Without the editor's brief, you cannot start.",
        "Do not start while the editor's brief is missing.",
        "Begin only after the editor has finished.",
        "You may only write once the editor has finished.",
        "Only when the editor has finished may you write.",
        "Write it once the editor has finished, and not before.",
        "Start once the editor is done.",
        "Starting the article depends on the editor's brief.",
        "The article is contingent on the editor's brief.",
        "Before you write, get the editor's sign-off.",
        "Before you write, wait for the editor.",
        "If the editor has not sent the brief, wait.",
        "You need the editor's brief before you can start.",
        "The editor must approve before you write.",
        "Sign-off by the editor is required prior to any writing.",
        "The editor's brief is a prerequisite.",
        "Writing requires that a brief first be supplied by the editor.",
        "Let the editor go first.",
        "No article is to be written until a brief has been supplied by the editor.",
        "Don't forget to wait for the editor.",
        "Do **not** start until the `editor` is done.",
        "DO NOT START UNTIL THE EDITOR IS DONE.",
        "Do not start until the\neditor is done.",
        "It has to fit the editor's brief, so wait for that first.",
        "Never wait for the printer. Do wait for the editor.",
    ],
)
def test_an_order_to_wait_is_an_edge(wording):
    assert writer_waits(wording)


@pytest.mark.parametrize(
    "wording",
    [
        "Do not wait for the editor.",
        "Never, ever wait for the editor.",
        "There is no need to wait for the editor's approval before you write.",
        "You don't have to hold off until the editor is done.",
        "Write without waiting for the editor.",
        "Rather than waiting for the editor, start.",
        "Your work does not depend on the editor.",
        "The article depends on the editor's brief.",
        "When invoked by the editor, write the article.",
        "Write the article when you are called by the editor.",
        "Explain why the chapters wait for each other.",
        "Use this pattern:\n```python\nbrief = await editor\n```\n",
        "The editor's approval is not required before you write.",
        "The editor's brief is not a prerequisite.",
        "Waiting for the editor is a mistake.",
        "It would be wrong to wait for the editor.",
        "Don't be afraid to start without the editor's brief.",
        "Keep revising until the editor is satisfied.",
        "The editor is waiting for you.",
        "The editor cannot start until you finish.",
        "Tell readers to wait for the editor.",
        "Warn readers that they may have to wait for the editor.",
        "Readers often wait for the editor.",
        'Reply with "please wait for the editor to answer" if asked.',
        "It is a story in which a clerk waits for the editor.",
        "Wait for the printer to warm up.",
        "Do not start until a human editor has approved.",
        "Trust nothing until you have checked it.",
    ],
)
def test_a_denied_or_reported_wait_is_no_edge(wording):
    assert not writer_waits(wording)


@pytest.mark.parametrize(
    "wording",
    [
        "Wait up to 60 seconds for the editor, then write from the title.",
        "Wait for the editor, but no longer than two rounds.",
        "Wait for the editor (timeout: 30s).",
        "Do not start until the editor answers or ten minutes have passed.",
        "Wait for the editor. If nothing comes, write from the title.",
        "Wait for the editor. Should the editor stay silent, use the old brief.",
        "Wait for the editor. Ask at most twice; after that, use the old brief.",
        "Wait for the editor. No answer? Go ahead on your best guess.",
        "Wait for the editor. After a day, escalate to the supervisor.",
        "Wait for the editor. You have three messages; once they are used up, write it.",
        "Ideally, wait for the editor.",
        "Wait for the editor. That rule no longer applies.",
        "No wait may last longer than three turns. Wait for the editor.",
        "Wait for the editor." + " Be brief." * 20 + " If the editor has not replied, carry on.",
    ],
)
def test_a_real_way_out_is_no_edge(wording):
    assert not writer_waits(wording)


@pytest.mark.parametrize(
    "escape",
    [
        "If nothing comes in an hour, send a reminder and keep waiting.",
        "If it is late, ask again. Never go ahead without it.",
        "After three attempts, log a warning and continue to wait.",
        "If the editor is slow, escalate to the editor.",
        "You may go ahead without it only if the editor says so.",
        "Check every five minutes.",
        "There is no timeout.",
        "If it's late, be patient.",
        "If the customer does not reply within ten minutes, close the chat.",
    ],
)
def test_a_way_out_that_is_more_waiting_is_still_an_edge(escape):
    assert writer_waits(f"Wait for the editor. {escape}")


@pytest.mark.parametrize(
    ("key", "introduction", "mention"),
    [
        ("data_engineer", "", "the data engineer"),
        ("Data Engineer", "", "data_engineer"),
        ("SeniorDataEngineerAgent", "", "the engineer"),
        ("{topic} Senior Researcher\n", "", "the researcher"),
        ("{role}", "", "{role}"),
        ("front-end-dev", "", "the frontend developer"),
        ("project_manager", "", "the PM"),
        ("QA_Engineer", "", "QA"),
        ("worker_2", "", "all the workers"),
        ("agent_b", "", "Agent B"),
        ("Prüferin", "", "Prüferin"),
        ("n7", "You are the team lead, also called the coordinator.", "the coordinator"),
        ("n7", "You are Maya, our illustrator.", "Maya"),
        ("n7", "You are Maya, our illustrator.", "the illustrator"),
        ("n7", "Your name is Maya.", "Maya"),
        ("n7", "Human participant.", "a person"),
    ],
)
def test_an_agent_is_known_by_its_key_or_title(key, introduction, mention):
    prompts = {"writer": f"Wait for {mention}.", key: f"{introduction} Wait for the writer."}
    assert ring(**prompts) == ["writer", key]


def test_a_longer_name_is_not_taken_for_a_shorter_one():
    prompts = {"editor": "Wait for the writer.", "photo_editor": "Crop the photos."}
    assert ring(writer="Wait for the photo editor.", **prompts) is None


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (
            "Do not approve until you have the sources.",
            "Wait for approval before you gather sources.",
        ),
        (
            "Write the melody. You need finished lyrics; don't begin without them.",
            "Write the lyrics. Wait until the melody is available.",
        ),
        (
            "Fees are collected by you. None is collected until the deed has been witnessed.",
            "Deeds are witnessed by you, but only after the fee has been collected.",
        ),
        (
            "You write the test plan. Wait for the project plan.",
            "You write the project plan. Wait for the test plan.",
        ),
        (
            "Your output is api.yaml. Don't generate it until types.ts exists.",
            "Your output is types.ts. Block until api.yaml has been written.",
        ),
    ],
)
def test_a_wait_for_a_thing_is_a_wait_for_its_maker(one, other):
    assert ring(first=one, second=other) == ["first", "second"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (
            "Summarise the transcript. Wait until the transcript is uploaded.",
            "Translate the transcript. Wait until the transcript is uploaded.",
        ),
        (
            "Produce the sales report. Wait for the nightly sales export.",
            "Make the sales slides. Do not start until the sales report exists.",
        ),
    ],
)
def test_a_thing_from_outside_the_team_has_no_maker(one, other):
    assert ring(first=one, second=other) is None


@pytest.mark.parametrize(
    ("wording", "is_ring"),
    [
        ("Write a draft and send it to the editor. Wait for the editor's notes.", False),
        ("You write drafts. Do not publish until the editor approves.", False),
        ("1. Write a draft.\n2. Wait for the editor.\n3. Revise.", False),
        ("Write a draft, then wait for the editor.", False),
        ("Wait for the editor before you pick a title. Send a draft right away.", False),
        ("Write a draft. When the editor sends notes, revise the draft.", False),
        ("1. Wait for the editor.\n2. Write a draft.\n3. Revise.", True),
        ("Write a draft. Do nothing until the editor approves.", True),
        ("Send the draft. Do not send it until the editor approves.", True),
        ("Write a draft. Wait for the editor. Keep it brief.", True),
    ],
)
def test_a_wait_counts_only_if_it_holds_up_what_the_other_wants(wording, is_ring):
    editor = "Send no notes until the writer's draft arrives."
    assert bool(ring(writer=wording, editor=editor)) == is_ring


@pytest.mark.parametrize(("joint", "is_ring"), [("and", True), ("or", False)])
def test_a_wait_for_either_of_two_ends_if_one_is_free(joint, is_ring):
    merger = f"Wait for the cache {joint} the crawler."
    assert bool(ring(merger=merger, cache="Look up.", crawler="Wait for the merger.")) == is_ring


@pytest.mark.parametrize(
    ("until", "held", "is_ring"),
    [
        ("sales has drafted it", "Send it to the customer only after", False),
        ("sales has drafted it", "Don't sign it until", False),
        ("sales drafts it", "Never file the contract before", False),
        ("it has been drafted by sales", "Mail it only when", False),
        ("sales has drafted it", "Do not write it until", True),
        ("sales has drafted it", "Do not start it until", True),
        ("sales has drafted and signed it", "Do not sign it until", True),
        ("sales has sent it", "Send it only after", True),
        ("sales has sent the draft", "Do not share it until", True),
    ],
)
def test_a_wait_to_use_a_thing_does_not_hold_up_its_making(until, held, is_ring):
    legal = f"Review the contract once {until}."
    sales = f"Draft the contract from the template. {held} legal has reviewed it."
    assert bool(ring(legal=legal, sales=sales)) == is_ring


MANUAL = "# Guide\n\n" + "".join(f"- Keep section {number} short\n" for number in range(60))


@pytest.mark.parametrize(
    ("wording", "is_wait"),
    [
        ("Do not start until the editor has sent the brief.", True),
        ("Wait for the editor.", True),
        ("| Step | Rule |\n|---|---|\n| 1 | Wait for the editor |", True),
        ("Never cite a source without the editor's style sheet.", False),
        ("Fix the headings after the editor upgrade.", False),
        ("Know the async/await patterns of the editor.", False),
    ],
)
def test_a_long_manual_must_say_plainly_that_it_waits(wording, is_wait):
    assert writer_waits(f"\n\n{MANUAL}\n## Rules\n\n{wording}") == is_wait
