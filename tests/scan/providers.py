"""Writes one tool call and its result as each provider's API documents them."""

import json


def openai_chat(id, name, arguments, result):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": [{"type": "text", "text": result}]},
    ]


def openai_functions(id, name, arguments, result):
    call = {"name": name, "arguments": json.dumps(arguments)}
    return [
        {"role": "assistant", "content": None, "function_call": call},
        {"role": "function", "name": name, "content": result},
    ]


def openai_responses(id, name, arguments, result):
    call = {"id": f"fc_{id}", "call_id": id, "name": name, "arguments": json.dumps(arguments)}
    return [
        {"type": "reasoning", "id": f"rs_{id}", "summary": []},
        {"type": "function_call", **call},
        {"type": "function_call_output", "call_id": id, "output": result},
    ]


def openai_mcp(id, name, arguments, result):
    call = {"id": id, "name": name, "arguments": json.dumps(arguments), "server_label": "shop"}
    return [{"type": "mcp_call", **call, "output": result, "error": None}]


def anthropic(id, name, arguments, result):
    thinking = {"type": "thinking", "thinking": f"Thought {id}", "signature": id}
    call = {"type": "tool_use", "id": id, "name": name, "input": arguments}
    answer = {"type": "tool_result", "tool_use_id": id, "content": result}
    return [
        {"role": "assistant", "content": [thinking, call]},
        {"role": "user", "content": [answer]},
    ]


def anthropic_mcp(id, name, arguments, result):
    call = {"type": "mcp_tool_use", "id": id, "name": name, "input": arguments}
    content = [{"type": "text", "text": result}]
    answer = {"type": "mcp_tool_result", "tool_use_id": id, "content": content, "is_error": False}
    return [{"role": "assistant", "content": [call, answer]}]


def bedrock(id, name, arguments, result):
    call = {"toolUse": {"toolUseId": id, "name": name, "input": arguments}}
    answer = {"toolResult": {"toolUseId": id, "content": [{"text": result}]}}
    return [
        {"role": "assistant", "content": [{"reasoningContent": {"redactedContent": id}}, call]},
        {"role": "user", "content": [answer, {"cachePoint": {"type": "default"}}]},
    ]


def gemini(id, name, arguments, result):
    call = {"thoughtSignature": id, "functionCall": {"name": name, "args": arguments}}
    answer = {"functionResponse": {"name": name, "response": {"output": result}}}
    return [
        {"role": "model", "parts": [{"text": f"Thought {id}", "thought": True}, call]},
        {"role": "user", "parts": [answer]},
    ]


def gemini_dumped(id, name, arguments, result):
    """The Python SDK dumps a part in snake case, with every field that is not set."""
    unset = dict.fromkeys(["text", "inline_data", "function_call", "function_response", "thought"])
    call = {"function_call": {"id": None, "name": name, "args": arguments}}
    answer = {"function_response": {"id": None, "name": name, "response": {"result": result}}}
    return [
        {"role": "model", "parts": [unset | call]},
        {"role": "tool", "parts": [unset | answer]},
    ]


def gemini_interactions(id, name, arguments, result):
    return [
        {"type": "thought", "signature": id},
        {"type": "function_call", "id": id, "name": name, "arguments": arguments},
        {"type": "function_result", "call_id": id, "name": name, "result": result},
    ]


def camel_case(id, name, arguments, result):
    call = {"id": id, "name": name, "args": arguments}
    return [
        {"role": "assistant", "content": "", "toolCalls": [call]},
        {"role": "tool", "toolCallId": id, "content": result},
    ]


def opentelemetry(id, name, arguments, result):
    call = {"type": "tool_call", "id": id, "name": name, "arguments": arguments}
    answer = {"type": "tool_call_response", "id": id, "response": result}
    return [{"role": "assistant", "parts": [call]}, {"role": "tool", "parts": [answer]}]


def langchain(id, name, arguments, result):
    """ChatAnthropic keeps a call both in the content and in `tool_calls`."""
    from langchain_core.messages import AIMessage, ToolMessage

    block = {"type": "tool_use", "id": id, "name": name, "input": arguments}
    return [
        AIMessage([block], tool_calls=[{"id": id, "name": name, "args": arguments}]),
        ToolMessage(result, tool_call_id=id, name=name),
    ]


PROVIDERS = [
    openai_chat,
    openai_functions,
    openai_responses,
    openai_mcp,
    anthropic,
    anthropic_mcp,
    bedrock,
    gemini,
    gemini_dumped,
    gemini_interactions,
    camel_case,
    opentelemetry,
    langchain,
]
