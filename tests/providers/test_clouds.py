"""Bedrock and Gemini through both frameworks. Their clients use urllib3 and aiohttp."""

import asyncio

import pytest

import deadlockguard as dg
from deadlockguard.demo.provider import Reply
from tests.providers.clients import outcomes, pass_time_when, sync_and_async, whole_and_streamed
from tests.support import spawn, until

amazon, google, agents, crewai = map(
    pytest.importorskip, ("langchain_aws", "langchain_google_genai", "langchain.agents", "crewai")
)
pytestmark = pytest.mark.usefixtures("aws")
both_clouds = pytest.mark.parametrize("cloud", ["bedrock", "gemini"])
STALL = Reply(stall_after=0)
CLAUDE, GEMINI = "anthropic.claude-3-5-sonnet-20240620-v1:0", "gemini-2.5-flash"


def in_langgraph(provider, cloud, is_async, stream, work, **settings):
    if cloud == "bedrock":
        model = amazon.ChatBedrockConverse(model=CLAUDE, base_url=provider.root)
    else:
        model = google.ChatGoogleGenerativeAI(model=GEMINI, base_url=provider.root, api_key="none")
    app = dg.guard(agents.create_agent(model, [work]), **settings)
    hello, modes = {"messages": "hello"}, ["values", *["messages"] * stream]

    async def collect():
        return [item async for item in app.astream(hello, stream_mode=modes)]

    items = asyncio.run(collect()) if is_async else list(app.stream(hello, stream_mode=modes))
    return items[-1][1]["messages"][-1].text


def in_crewai(provider, cloud, is_async, stream, work, **settings):
    if cloud == "bedrock":
        model = crewai.LLM(model=f"bedrock/{CLAUDE}", stream=stream)
    else:
        client = {"http_options": {"base_url": provider.root}}
        model = crewai.LLM(
            model=f"gemini/{GEMINI}", api_key="-", client_params=client, stream=stream
        )
    tools = [crewai.tools.tool(work)]
    agent = crewai.Agent(role="a", goal="g", backstory="b", llm=model, tools=tools)
    task = crewai.Task(name="t", description="Do it.", expected_output="text", agent=agent)
    app = dg.guard(crewai.Crew(agents=[agent], tasks=[task]), **settings)
    return (asyncio.run(app.akickoff()) if is_async else app.kickoff()).raw


@pytest.fixture
def work(provider):
    """Gives a tool, which has the list `ran`. The model's second request hangs."""
    replies = [Reply(calls=[("search", {})], usage=(7, 3)), STALL, Reply("Done.", usage=(7, 3))]

    def answer(request):
        return Reply(status=404) if "count" in request.path else replies.pop(0)

    def search() -> str:
        """Does the work."""
        search.ran.append(True)
        return "It is done."

    search.ran, search.is_hung, provider.script = [], lambda: len(replies) == 1, answer
    return search


def past_the_hang(clock, work, call):
    until(lambda: work.is_hung() or call.done())
    pass_time_when(clock, "the first content from 127.0.0.1")
    clock.run_until(lambda: not work.is_hung() or call.done(), step=0.1)  # A retry backs off.
    result = call.result()
    assert work.ran == [True]
    return result


@pytest.mark.parametrize("framework", [in_langgraph, in_crewai])
@both_clouds
@sync_and_async
@whole_and_streamed
def test_a_request_that_hangs_once_is_retried_and_no_tool_runs_twice(
    provider, clock, work, framework, cloud, is_async, stream
):
    if stream and (framework, cloud) == (in_crewai, "bedrock"):
        pytest.skip("Unguarded too, CrewAI loses the tool calls in Bedrock's stream.")
    # Amazon's SDK tries again by itself. The version of Google's that CrewAI pins does not.
    retries = 1 if cloud == "gemini" else 0
    settings = {"model_timeout": 60, "retries": retries}
    with dg.run() as run:
        call = spawn(framework, provider, cloud, is_async, stream, work, **settings)
        assert past_the_hang(clock, work, call) == "Done."
    assert outcomes(run) == [("timeout", "retried")]
    assert (run.usage.calls, run.usage.tokens) == (2 + retries, 20)
    until(lambda: provider.open_requests == 0)


def test_an_error_that_crewai_raises_from_itself_still_gets_the_fallback(provider, clock, work):
    settings = {"model_timeout": 60, "fallback": lambda: "stand-in"}
    call = spawn(in_crewai, provider, "gemini", False, False, work, **settings)
    assert past_the_hang(clock, work, call) == "stand-in"


def test_the_framework_reads_a_reply_whose_form_is_new_to_us(provider):
    counts = {"X-Amzn-Bedrock-Input-Token-Count": "7", "X-Amzn-Bedrock-Output-Token-Count": "3"}
    headers = {"Content-Type": "application/json", **counts}
    provider.script = Reply(chunks=[b'{"generation": "Four."}'], headers=headers)
    model = amazon.ChatBedrock(model="meta.llama3-8b-instruct-v1:0", base_url=provider.root)
    with dg.run() as run:
        assert dg.agent_endpoint(lambda: model.invoke("2+2?").text)() == "Four."
    assert (run.usage.calls, run.usage.tokens, run.incidents) == (1, 10, [])
