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
from deadlockguard._scan.formats.chunks import joined
from deadlockguard._scan.formats.values import at, conversation_of, text_at
from deadlockguard._scan.records import Entry, Excerpt

# Besides the plain names, these are the keys of the providers' batch files, of Bedrock's invocation
# logs and of Vertex AI's request logs.
_REQUESTS = (
    *("request.body", "request", "request_body", "body", "params"),
    *("modelInput", "input.inputBodyJson", "full_request"),
)
_RESPONSES = (
    *("response.body", "response", "response_body"),
    *("modelOutput", "output.outputBodyJson", "full_response"),
)
#: Where Gemini's SDK runs the tools itself, its response holds the calls that led to it.
_CALLS_MADE = ("automatic_function_calling_history", "automaticFunctionCallingHistory")
_PREVIOUS = ("previous_response_id", "previous_interaction_id")


def read(record: Fields) -> list[Excerpt] | None:
    request, response = fields_of(parsed(at(record, *_REQUESTS))), parsed(at(record, *_RESPONSES))
    if _is_embedding(request or record):
        return []
    is_wrapped = request is not None and ("messages" in request or _is_request(request))
    excerpt = read_exchange(request, response) if is_wrapped else None
    if excerpt is None and _is_request(record):
        excerpt = read_exchange(record, response)
    if excerpt is None:
        reply = None if "messages" in record else read_response(response or record)
        if reply is None or not (reply or "candidates" in record):
            return None
        excerpt = _answered([entry_of(message) for message in reply], response or record)
    excerpt.conversation = conversation_of(record) or excerpt.conversation
    return [excerpt]


def _answered(reply: list[Entry], response: object) -> Excerpt:
    """Read a response that was saved without its request."""
    for entry in reply:
        entry.reply_id = text_at(response, "responseId", "response_id")
    if calls := at(response, *_CALLS_MADE):
        return Excerpt(entries_of(calls), "history", reply=reply)
    return Excerpt([], reply=reply, response_id=_response_id(response))


def read_exchange(request: object, response: object, agent: str | None = None) -> Excerpt | None:
    """Read what went to a model and what came back, as a log or a tracer kept them."""
    entries = _history(request, agent)
    if entries is None:
        return None
    # With either of these keys the provider holds the history, and the request adds to it.
    stored = text_at(request, "conversation.id", "conversation")
    previous = text_at(request, *_PREVIOUS)
    if calls := at(response, *_CALLS_MADE):
        entries = entries_of(calls, agent)
    response = joined(response)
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
    return bool(entries_if_messages(body.get("contents"))) or any(key in body for key in _PREVIOUS)


def _is_embedding(body: Fields) -> bool:
    """A proxy logs these among the chats. Their `input` is texts or tokens, and no messages."""
    return "input" in body and "messages" not in body and "embed" in (text_at(body, "model") or "")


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
    return text_at(response, "id") if isinstance(at(response, "output", "steps"), list) else None
