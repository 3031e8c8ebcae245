"""A support agent on a real client, whose provider hangs once or whose model keeps repeating."""

from collections.abc import Callable

from deadlockguard.demo.provider import HANG, Provider, Reply, Request

QUESTION = "How do refunds work?"
ANSWER = "Refunds are paid within five days."
APOLOGY = "The handbook is unavailable, so I have passed your question to a colleague."

#: This takes the provider's URL and the settings of `guard`, and returns the agent's answer.
Ask = Callable[..., str]


def search(query: str) -> str:
    """Search the handbook."""
    return "Error: the index is unavailable."


def hung_request(ask: Ask) -> str:
    with Provider([HANG, ANSWER]) as provider:
        return ask(provider.url, model_timeout=2)


def looping_agent(ask: Ask) -> str:
    def model(request: Request) -> Reply:
        """Try the search in other words, until the guard says that it keeps failing."""
        if _is_told(request):
            return Reply(APOLOGY)
        query = f"refund {('policy', 'rules', 'terms')[request.number % 3]}"
        return Reply("Sorry, let me try that again.", calls=[("search", {"query": query})])

    with Provider(model) as provider:
        return ask(provider.url)


def _is_told(request: Request) -> bool:
    """The tool's own result does not name the tool, and the guard's correction does."""
    return "search" in str(request.messages[-1]["content"])
