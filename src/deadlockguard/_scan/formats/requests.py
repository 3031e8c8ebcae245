"""Reads logs of requests to a model, with or without their responses."""

from __future__ import annotations

from deadlockguard._model.messages import (
    Fields,
    fields_of,
    parsed,
    read_messages,
    read_response,
)
from deadlockguard._scan.formats.chat import entries_if_messages, entries_of, entry_of
from deadlockguard._scan.formats.values import at, conversation_of, text_at
from deadlockguard._scan.records import Entry, Excerpt

# Besides the plain names, these are the keys of OpenAI's and Anthropic's batch files, and of
# Bedrock's invocation logs.
_REQUESTS = ("request.body", "request", "request_body", "body", "params", "input.inputBodyJson")
_RESPONSES = ("response.body", "response", "response_body", "output.outputBodyJson")


def read(record: Fields) -> list[Excerpt] | None:
    request, response = fields_of(parsed(at(record, *_REQUESTS))), parsed(at(record, *_RESPONSES))
    is_wrapped = request is not None and ("messages" in request or _is_request(request))
    excerpt = read_exchange(request, response) if is_wrapped else None
    if excerpt is None and _is_request(record):
        excerpt = read_exchange(record, response)
    if excerpt is None:
        reply = None if "messages" in record else read_response(response or record)
        if not reply:
            return None
        excerpt = Excerpt([], reply=[entry_of(message) for message in reply])
        excerpt.response_id = _response_id(response or record)
    excerpt.conversation = conversation_of(record) or excerpt.conversation
    return [excerpt]


def read_exchange(request: object, response: object, agent: str | None = None) -> Excerpt | None:
    """Read what went to a model and what came back, as a log or a tracer kept them."""
    entries = _history(request, agent)
    if entries is None:
        return None
    # With either of these keys the provider holds the history, and the request adds to it.
    stored = text_at(request, "conversation.id", "conversation")
    previous = text_at(request, "previous_response_id")
    return Excerpt(
        entries,
        "new" if stored or previous else "history",
        stored or conversation_of(fields_of(request) or {}),
        _reply(response, agent),
        _response_id(response),
        previous,
    )


def _is_request(body: Fields) -> bool:
    """A graph's state has `messages` too, and a key such as `input` could be anything."""
    if "model" in body or "modelId" in body:
        return at(body, "messages", "contents", "input") is not None
    return bool(entries_if_messages(body.get("contents"))) or "previous_response_id" in body


def _history(request: object, agent: str | None) -> list[Entry] | None:
    history = (
        request if fields_of(request) is None else at(request, "messages", "contents", "input")
    )
    if history is None:
        return None
    if at(request, "contents") is not None:
        return [entry_of(message, agent) for message in read_messages(history, "user")]
    if isinstance(history, list) and len(history) == 1 and entries_if_messages(history[0]):
        history = history[0]  # LangChain traces a batch of one prompt.
    return entries_of(history, agent)


def _reply(response: object, agent: str | None) -> list[Entry]:
    generations = at(response, "generations")
    if isinstance(generations, list):  # LangChain keeps a list of them for each prompt.
        first = generations[0] if generations and isinstance(generations[0], list) else generations
        response = [at(each, "message", "text") for each in first[:1]]
    if isinstance(response, list | str):
        messages = read_messages(response, "assistant")
    else:
        messages = read_response(response) or []
    return [entry_of(message, agent) for message in messages]


def _response_id(response: object) -> str | None:
    return text_at(response, "id") if isinstance(at(response, "output"), list) else None
