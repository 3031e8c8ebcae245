"""Lets one caller, of any number in any process, put a mark on a parked checkpoint.

Guarantee: `mark_once` returns a mark to at most one caller, whether the checkpointer keeps the
first or the last write under an id. It needs only that a read shows the writes that have finished.

A checkpointer has no compare-and-set, so callers exclude each other with notes that are each
written once, under ids of their own. A caller writes a claim and then reads all claims. Of two
callers, at least one therefore sees the other. One that sees an earlier claim gives way, and one
that sees only later claims waits until those are released. The claim of a caller that died expires.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from deadlockguard.langgraph._interrupts import NOTE, note_id
from deadlockguard.langgraph._saver_io import SaverIO

# A caller relies on its own claim for half of this time, so clocks may differ by the other half.
CLAIM_SECONDS = 600
_POLL_SECONDS, _POLLS = 0.05, 200


def notes_of(saved: CheckpointTuple) -> dict[str, Any]:
    return {key: value for key, to, value in saved.pending_writes or () if to == NOTE}


async def mark_once(io: SaverIO, saved: CheckpointTuple, marks: Mapping[str, str]) -> set[str]:
    """Write the marks that nobody has written yet, and return those that this call won.

    `marks` maps each mark's id to that of a note which voids it. Nothing is won unless `saved` is
    still the latest checkpoint of its thread.
    """
    claim = _MarkingTurn(io, saved)
    await claim.write(claim.token, {"claimed": claim.time})
    try:
        notes = await claim.wait_for_turn()
        if notes is None:
            return set()
        for mark in marks.keys() - notes.keys():
            await claim.write(mark, claim.token)
        notes = await claim.read()
        if notes is None or time.monotonic() - claim.began > CLAIM_SECONDS / 2:
            return set()
        ours = (mark for mark in marks if notes.get(mark) == claim.token)
        return {mark for mark in ours if marks[mark] not in notes}
    finally:
        await claim.write(note_id("released", claim.token), True)


class _MarkingTurn:
    def __init__(self, io: SaverIO, saved: CheckpointTuple) -> None:
        self._io, self._saved = io, saved
        self.token, self.time, self.began = str(uuid.uuid4()), time.time(), time.monotonic()

    async def write(self, key: str, value: Any) -> None:
        await self._io.call(self._io.saver, "put_writes", self._saved.config, [(NOTE, value)], key)

    async def read(self) -> dict[str, Any] | None:
        """Return the checkpoint's notes, or None if its thread has moved on."""
        thread = {"thread_id": self._saved.config["configurable"]["thread_id"]}
        latest = await self._io.call(self._io.saver, "get_tuple", {"configurable": thread})
        is_same = latest is not None and latest.checkpoint["id"] == self._saved.checkpoint["id"]
        return notes_of(latest) if is_same else None

    async def wait_for_turn(self) -> dict[str, Any] | None:
        """Return the notes once this is the only claim, or None if it must give way."""
        for _ in range(_POLLS):
            notes = await self.read()
            if notes is None or not (rivals := self._rivals(notes)):
                return notes
            if min(rivals) < (self.time, self.token):
                break
            await self._io.sleep(_POLL_SECONDS)
        return None

    def _rivals(self, notes: Mapping[str, Any]) -> list[tuple[float, str]]:
        return [
            (value["claimed"], token)
            for token, value in notes.items()
            if isinstance(value, dict)
            and token != self.token
            and note_id("released", token) not in notes
            and value["claimed"] > self.time - CLAIM_SECONDS
        ]
