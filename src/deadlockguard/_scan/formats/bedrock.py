"""Reads Bedrock's model invocation logs, which hold every call that an account made."""

from __future__ import annotations

from deadlockguard._model.messages import Fields, parsed
from deadlockguard._scan.formats.requests import read_exchange
from deadlockguard._scan.formats.values import at, conversation_of, text_at
from deadlockguard._scan.records import Excerpt, unreadable

#: Bedrock writes this to CloudWatch when logging is turned on.
FIRST_EVENT = "Permissions are correctly set"


def read(record: Fields) -> list[Excerpt] | None:
    if record.get("schemaType") != "ModelInvocationLog":
        return None
    request = parsed(at(record, "input.inputBodyJson"))
    if at(request, "messages", "input") is not None:
        excerpt = read_exchange(request, parsed(at(record, "output.outputBodyJson")))
        if excerpt is not None:
            excerpt.conversation = conversation_of({"metadata": record.get("requestMetadata")})
            return [excerpt]
    model = text_at(record, "modelId") or ""
    if "errorCode" in record or "embed" in model or "rerank" in model:
        return []
    # Bedrock leaves a body of more than 100 KB out of the log, and gives its place in S3.
    is_elsewhere = at(record, "input.inputBodyS3Path") is not None
    what = "request whose body is in S3" if is_elsewhere else "request with no messages"
    return [Excerpt([unreadable(what)], channel=what)]
