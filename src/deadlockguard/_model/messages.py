"""Reads a chat message of any provider into its role, text, tool calls and tool results.

It knows OpenAI's chat messages and Responses items, Anthropic's and Bedrock Converse's blocks,
Gemini's parts, LangChain's messages in their live and serialised forms, and the parts of
OpenTelemetry's GenAI conventions. A message may be parsed JSON or an SDK's own object. Forms are
told apart by their keys, so no SDK is imported.

Nothing is dropped in silence. Reasoning and bookkeeping are left out on purpose, a picture or file
becomes a word that differs whenever its content does, and anything else is listed in `unreadable`.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]
Fields = Mapping[str, Any]

#: This is listed as unreadable for an item of `tool_calls` that is not an object.
MALFORMED_CALL = "tool call"

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}
_BODIES = ("content", "parts", "tool_calls", "toolCalls", "function_call", "refusal", "audio")
#: Gemini's Interactions API gives its messages a type in place of a role.
_STEPS = {"user_input": "user", "model_output": "model", "system_input": "system"}


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# A block is known by its `type`. Bedrock's and Gemini's blocks have none, and are known by a key.
_TEXTS = _set("text input_text output_text refusal incomplete_text")
_CALLS = _set(
    "tool_use server_tool_use mcp_tool_use tool_call server_tool_call invalid_tool_call "
    "tool_call_chunk server_tool_call_chunk mcp_approval_request program toolUse functionCall "
    "toolCall executableCode executable_code"
)
_RESULTS = _set(
    "tool_result tool_call_response server_tool_call_response tool_search_output program_output "
    "mcp_approval_response toolResult functionResponse function_response toolResponse "
    "tool_response codeExecutionResult code_execution_result function_result file_search_result "
    "google_maps_result google_search_result processing_result retrieval_result tool_search_result "
    "url_context_result"
)
_ATTACHMENTS = _set(
    "image image_url input_image audio input_audio output_audio video file input_file document "
    "media blob uri text-plain search_result searchResult container_upload computer_screenshot "
    "inlineData inline_data fileData file_data"
)
_LEFT_OUT = _set(
    "reasoning thinking redacted_thinking incomplete_thinking reasoningContent reasoning_content "
    "compaction compaction_trigger cachePoint mcp_list_tools mcp_tool_listing additional_tools "
    "tool_addition tool_removal toolAddition toolRemoval fallback remove thoughtSignature "
    "thought_signature videoMetadata video_metadata"
)
_OTHER_ITEMS = ("item_reference", "thought")
_WRAPPERS = _set("guardContent citationsContent json")
_KEYS = _CALLS | _RESULTS | _ATTACHMENTS | _LEFT_OUT | _WRAPPERS | {"text", "function_call"}

_IDS = ("call_id", "tool_use_id", "tool_call_id", "toolUseId", "approval_request_id", "id")
_ARGUMENTS = ("arguments", "args", "input", "action", "actions", "operation", "queries", "code")
_OUTPUTS = ("content", "output", "outputs", "response", "result", "results", "tools", "approve")
_FAILURES = ("error", "failed", "OUTCOME_FAILED", "OUTCOME_DEADLINE_EXCEEDED")
_TO_LETTERS = str.maketrans("0123456789abcdef", "ghijklmnopqrstuv")


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str | None
    name: str
    #: Equal arguments give equal text: JSON with sorted keys, or free text as it was written.
    arguments: str

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"


@dataclass(frozen=True, slots=True)
class ToolResult:
    #: This is the id of its call. Gemini and OpenAI's older form give only the tool's name.
    id: str | None
    name: str | None
    text: str
    #: The provider or the framework marked it as an error. Its text is not looked at.
    failed: bool = False


@dataclass(slots=True)
class Message:
    role: Role
    #: This is the speaker's name, or a role that is none of the four.
    name: str | None = None
    id: str | None = None
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    #: Anthropic, Bedrock and Gemini send these in the `user` role. A tool that the provider runs
    #: has its call and its result in one `assistant` message.
    results: list[ToolResult] = field(default_factory=list)
    #: These are the types of the blocks that were not understood.
    unreadable: list[str] = field(default_factory=list)
    #: This is the role as it was written, such as `ai` or `model`.
    speaker: str | None = None


def read_message(value: object) -> Message | None:
    """Return the message that `value` is, or None if it is none. JSON data never raises."""
    if type(value) is dict and len(value) == 2 and type(text := value.get("content")) is str:
        # Most messages are this plain, and each model call has its whole history read.
        role = value.get("role")
        if role in ("system", "user", "assistant"):
            return Message(role, text=text)
    fields = _message_fields(value)
    if fields is None:
        return None
    kind = _string(fields, "type") or ""
    speaker = _string(fields, "role") or _STEPS.get(kind) or _role_of_class(kind)
    if speaker and any(key in fields for key in _BODIES):
        return _spoken(speaker, fields)
    if speaker == "model" and len(fields) == 1:  # Gemini leaves out `parts` where there are none.
        return _spoken(speaker, fields)
    if "parts" in fields and not kind:
        return _spoken("user", fields)  # Gemini lets the role be left out.
    return _item(kind, fields)


def read_request(body: object) -> list[Message] | None:
    """Return the history in the body of a request to a model, or None if it holds none.

    Instructions that stand beside the history, such as Anthropic's `system`, are not included.
    """
    history = _first(fields_of(body) or {}, "messages", "contents", "input")
    return None if history is None else read_messages(history, "user")


def read_response(body: object) -> list[Message] | None:
    """Return the reply in the body of a whole response, or None. The first choice is taken."""
    fields = fields_of(body) or {}
    choices = _first(fields, "choices", "candidates")
    if isinstance(choices, list):
        choice = (fields_of(choices[0]) if choices else None) or {}
        return read_messages(_first(choice, "message", "content", "text") or [], "assistant")
    steps = fields.get("steps")  # Gemini's Interactions API answers with these.
    if isinstance(steps, list) and "status" in fields and any(map(read_message, steps)):
        return read_messages(steps, "assistant")
    output = fields.get("output")
    if isinstance(output, list) and fields.get("object", "response") == "response":
        return None if "type" in fields else read_messages(output, "assistant")
    message = read_message((fields_of(output) or {}).get("message") or body)
    return [message] if message and message.role == "assistant" else None


def read_messages(values: object, role: Role) -> list[Message]:
    """Read a list of messages, or one. Bare text and bare blocks are taken to be said by `role`."""
    items = values if isinstance(values, list) else [values]
    return [read_message(item) or _spoken(role, {"content": [item]}) for item in items]


def fields_of(value: object) -> Fields | None:
    """Return the fields of a mapping or of a pydantic model, and None for anything else."""
    if isinstance(value, Mapping):
        return value
    if hasattr(type(value), "__pydantic_fields__"):
        return {**vars(value), **(getattr(value, "__pydantic_extra__", None) or {})}
    return None


def as_text(value: object) -> str:
    """Return text as it is, and anything else as JSON in which the order of keys is fixed."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, sort_keys=True, default=_plain)
    except (TypeError, ValueError):  # Live objects may have cycles, or keys that JSON lacks.
        return str(value)


def parsed(value: object) -> Any:
    """Return the object or array that a string holds as JSON, and anything else unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def call_of(name: str, arguments: object, id: str | None = None) -> ToolCall:
    """Make a call from arguments that are data, JSON text or free text."""
    return ToolCall(id, name, "{}" if arguments in (None, "") else as_text(parsed(arguments)))


def result_text(output: object) -> str:
    """Return a tool's output as text. Data that is no known block is kept as JSON."""
    if not isinstance(output, list) or not output:
        return "" if output is None else as_text(output)
    message = Message("tool")
    _add_content(message, output)
    is_blocks = not (message.unreadable or message.calls or message.results)
    # A row of data may have a key such as `text` too, and its other keys must not be lost.
    is_blocks &= all(not isinstance(b, dict) or "type" in b or len(b) == 1 for b in output)
    return message.text if is_blocks and message.text else as_text(output)


def _message_fields(value: object) -> Fields | None:
    if isinstance(value, list | tuple):
        is_pair = len(value) == 2 and isinstance(value[0], str)
        if is_pair and (isinstance(value, tuple) or value[0] in _ROLES):
            return {"role": value[0], "content": value[1]}
        return None
    fields = fields_of(value)
    if fields is None:
        return None
    # LangChain's two serialised forms keep the message one level down.
    kwargs, path, data = fields.get("kwargs"), fields.get("id"), fields.get("data")
    if isinstance(kwargs, Mapping) and isinstance(path, list) and path:
        return {"type": path[-1], **kwargs}
    if isinstance(data, Mapping) and "content" in data and "content" not in fields:
        return {"type": fields.get("type"), **data}
    return fields


def _role_of_class(kind: str) -> str | None:
    """LangChain's `type` is a role such as `ai`, or a class such as `AIMessageChunk`."""
    role = kind.removesuffix("Chunk").removesuffix("Message").lower()
    return role if role in _ROLES else None


def _spoken(speaker: str, fields: Fields) -> Message:
    role = _ROLES.get(speaker.lower())
    name = _string(fields, "name") or (None if role else speaker)
    message = Message(role or "assistant", name, _string(fields, "id"), speaker=speaker)
    content = _first(fields, "content", "parts")
    if role == "tool" and "parts" not in fields and not _holds_results(content):
        call = _string(fields, "tool_call_id", "toolCallId")
        message.results.append(ToolResult(call, name, result_text(content), _has_failed(fields)))
        return message
    _add_content(message, content)
    _add_text(message, _string(fields, "refusal"))
    _add_text(message, _string(fields_of(fields.get("audio")) or {}, "transcript"))
    _add_listed_calls(message, fields)
    return message


def _holds_results(content: object) -> bool:
    blocks = map(fields_of, content) if isinstance(content, list) else ()
    return any(block and _kind_of(block)[0] in _RESULTS for block in blocks)


def _add_listed_calls(message: Message, fields: Fields) -> None:
    """Add the calls that stand beside the content. LangChain keeps each in both places."""
    listed: list[object] = []
    for source in (fields, fields_of(fields.get("additional_kwargs")) or {}):
        for key in ("tool_calls", "toolCalls", "invalid_tool_calls", "function_call"):
            if value := source.get(key):
                listed += value if isinstance(value, list | tuple) else [value]
        if listed:
            break
    calls = []
    for each in listed:
        if (call := fields_of(each)) is None:
            message.unreadable.append(MALFORMED_CALL)
        else:
            inner = fields_of(_first(call, "function", "custom")) or {}
            calls.append(_call("tool_call", {**call, **inner}))
    if calls:
        ids = {None, *(call.id for call in calls)}
        message.calls = [call for call in message.calls if call.id not in ids] + calls


def _item(kind: str, fields: Fields) -> Message | None:
    """In OpenAI's Responses API, calls, results and reasoning stand between the messages."""
    is_result = _is_result(kind)
    if not (is_result or _is_call(kind) or kind in _LEFT_OUT or kind in _OTHER_ITEMS):
        return None
    message = Message("tool" if is_result else "assistant", id=_string(fields, "id"))
    _add_block(message, fields)
    return message


def _add_content(message: Message, content: object) -> None:
    for block in content if isinstance(content, list | tuple) else [content]:
        if (fields := fields_of(block)) is not None:
            _add_block(message, fields)
        elif isinstance(block, list | tuple):
            message.unreadable.append("list")
        elif block is not None:
            _add_text(message, str(block))


def _add_block(message: Message, block: Fields) -> None:
    kind, fields = _kind_of(block)
    if kind in _LEFT_OUT or block.get("thought") is True or block.get("type") == "thought":
        return
    if kind in _TEXTS:
        text = _first(fields, "text", "content", "refusal")
        _add_text(message, None if text is None else as_text(text))
    elif _is_result(kind):
        message.results.append(_result(kind, fields))
    elif _is_call(kind):
        message.calls.append(_call(kind, fields))
        if kind != "invalid_tool_call" and _first(fields, "error", *_OUTPUTS) is not None:
            message.results.append(_result(kind, fields))
    elif kind in _ATTACHMENTS:
        _add_text(message, _attachment(fields))
    elif kind in _WRAPPERS:
        _add_text(message, _unwrapped_text(kind, block.get(kind, block)))
    elif kind:
        message.unreadable.append(kind)


def _kind_of(block: Fields) -> tuple[str, Fields]:
    """Return a block's kind, which is empty for an empty block, and the fields of that kind."""
    if kind := _string(block, "type"):
        return kind, block
    keys = [key for key, value in block.items() if value is not None]
    known = [key for key in keys if key in _KEYS]
    if not known:
        return str(keys[0]) if keys else "", block
    kind = min(known, key=_LEFT_OUT.__contains__)  # Gemini puts a signature beside a call.
    return kind, (None if kind == "text" else fields_of(block[kind])) or block


def _is_call(kind: str) -> bool:
    return kind in _CALLS or kind.endswith("_call")


def _is_result(kind: str) -> bool:
    return kind in _RESULTS or kind.endswith(("_call_output", "_tool_result"))


def _call(kind: str, fields: Fields) -> ToolCall:
    """A provider's built-in tool has no name, so its type serves as one."""
    name = _string(fields, "name", "toolName", "tool_name", "toolType", "tool_type")
    arguments = _first(fields, *_ARGUMENTS, "server_tool_call")
    return call_of(name or kind.removesuffix("_call"), arguments, _string(fields, *_IDS))


def _result(kind: str, fields: Fields) -> ToolResult:
    output = _first(fields, "error", *_OUTPUTS, "server_tool_call_response")
    failed = _has_failed(fields)
    inner = fields_of(output) or {}
    if kind in ("functionResponse", "function_response"):
        # Gemini takes only an object, and documents the keys `output` and `error` for it.
        failed = bool(inner.get("error"))
        if len(inner) == 1 and inner.keys() <= {"output", "error", "result"}:
            (output,) = inner.values()
    elif inner_kind := _string(inner, "type"):
        failed |= inner_kind.endswith("_error")
        output = [output] if inner_kind in _ATTACHMENTS else output
    text = _attachment(output) if kind == "image_generation_call" and output else None
    name = _string(fields, "name")
    return ToolResult(_string(fields, *_IDS), name, text or result_text(output), failed)


def _has_failed(fields: Fields) -> bool:
    is_marked = bool(fields.get("is_error") or fields.get("error"))
    return is_marked or _string(fields, "status", "outcome") in _FAILURES


def _unwrapped_text(kind: str, value: object) -> str:
    """Bedrock wraps text that is guarded or has citations, and a tool's JSON."""
    inner = None if kind == "json" else _first(fields_of(value) or {}, "content", "text")
    return (
        as_text(value)
        if inner is None
        else result_text(inner if isinstance(inner, list) else [inner])
    )


def _attachment(content: object) -> str:
    """The checksum is spelled in letters, because the loop rule takes digits for a mere id."""
    checksum = zlib.crc32(as_text(content).encode(errors="replace"))
    return f"[attachment {f'{checksum:08x}'.translate(_TO_LETTERS)}]"


def _add_text(message: Message, text: str | None) -> None:
    if text:
        message.text = f"{message.text}\n{text}" if message.text else text


def _first(fields: Fields, *keys: str) -> Any:
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def _string(fields: Fields, *keys: str) -> str | None:
    value = _first(fields, *keys)
    return value if isinstance(value, str) and value else None


def _plain(value: object) -> object:
    fields = fields_of(value)
    return str(value) if fields is None else {k: v for k, v in fields.items() if v is not None}
