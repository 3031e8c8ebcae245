"""Says who is stuck, where, and on what. Reports, notices and `top` all read it from here."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from types import FrameType

from deadlockguard._core import contexts
from deadlockguard._core.activity import Activity, is_running, within
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.wait_graph import Owner, View, who
from deadlockguard._cpython import blocking, stacks
from deadlockguard._model.incident import Incident, Kind, Party

_LONGEST_CHAIN = 20
_ANY_FIX = "find out why that call is slow, or give it a longer limit or a fallback."
_OVERLOAD_FIX = "see why the calls before it timed out, or make fewer at once."
_HTTP = ("httpx", "httpcore", "urllib3", "http.client", "aiohttp")

#: For a stack that has one of these modules, this is its wait and the fix. The first wins.
_LIBRARIES: dict[tuple[str, ...], tuple[str, str]] = {
    ("psycopg_pool", "sqlalchemy.pool", "asyncpg.pool"): (
        "a free connection of a database pool",
        "the pool is exhausted. Enlarge it, or find what holds its connections.",
    ),
    ("langgraph.checkpoint",): (
        "the checkpointer",
        "check the checkpointer's database, and give its connections a timeout.",
    ),
    ("mcp.", "crewai.mcp", "langchain_mcp_adapters"): (
        "an MCP server",
        "check that the MCP server is alive and answers, or set tool_timeout.",
    ),
    ("psycopg", "asyncpg", "aiosqlite", "pymysql", "sqlalchemy", "pymongo", "redis."): (
        "a database",
        "look for a slow query or a lock in the database, or give the query a timeout.",
    ),
    _HTTP: ("an HTTP server", "give that request a timeout, and check the server."),
}
_CHECKPOINTER = _LIBRARIES["langgraph.checkpoint",]
_SAVER_METHODS = ("put", "put_writes", "get_tuple", "aput", "aput_writes", "aget_tuple")
_FIXES = {
    blocking.SOCKET: "give that socket a timeout, and check its peer.",
    blocking.SUBPROCESS: "give the subprocess a timeout, and check that it needs no input.",
    blocking.QUEUE: "check that whatever fills or drains that queue is still running.",
    blocking.SLEEP: "bound the loop that sleeps, or call heartbeat() in it if the wait is meant.",
    blocking.FUTURE: "check that the work behind that future has a thread and can finish.",
}


@dataclass
class Waiting:
    """What one activity's own code is doing."""

    #: This is a clause such as "is blocked in a queue", if anything is known.
    what: str | None = None
    #: This is the user's innermost line, or failing that a library's.
    site: str | None = None
    fix: str = _ANY_FIX
    stack: list[str] = field(default_factory=list)


def waiting_for(activity: Activity) -> Waiting:
    if activity.moved and not activity.runs_on:
        return Waiting("has not started, because the process is overloaded", fix=_OVERLOAD_FIX)
    frames = _frames_with_awaits(activity)
    found = explain_for(activity, frames)
    blocks = [child for child in list(activity.children) if child.work.kind == "block"]
    requests = [r for each in (activity, *blocks) for r in list(each.requests or ())]
    if requests:
        add_request(found, frames, requests[0].describe(), requests[0].fix())
    return found


def explain_for(activity: Activity, frames: list[FrameType]) -> Waiting:
    found = explain(frames)
    found.site = stacks.user_site(frames) or _started_at(activity) or found.site
    return found


def _started_at(activity: Activity) -> str | None:
    """Return the user's line that led to an activity which runs only a framework's code."""
    callers = dict.fromkeys((a.caller, a.thread) for a in activity.lineage() if a.caller)
    return next(filter(None, (stacks.user_site(stacks.frames_of(*c)) for c in callers)), None)


def add_request(found: Waiting, frames: list[FrameType], what: str, fix: str) -> None:
    library = _library(frames)
    if library is None or library is _LIBRARIES[_HTTP]:
        found.what, found.fix = what, fix
    else:
        found.what = f"is waiting for {library[0]}: {what}"


def explain(frames: list[FrameType]) -> Waiting:
    """Say what a stack is waiting for."""
    found = Waiting(site=stacks.best_site(frames), stack=stacks.trace(frames))
    blocked, peer = blocking.blocked_in(frames), _peer(frames)
    if library := _library(frames):
        found.what = f"is waiting for {library[0]}{f' at {peer}' if peer else ''}"
        found.fix = library[1]
    elif blocked:
        found.what = f"is blocked in {blocked}{f' from {peer}' if peer else ''}"
        found.fix = _FIXES.get(blocked, _ANY_FIX)
    return found


def _library(frames: list[FrameType]) -> tuple[str, str] | None:
    # Only the calls that the user's innermost line made can say what that line is waiting for.
    users = [i for i, f in enumerate(frames) if stacks.origin(f.f_code.co_filename) == "user"]
    modules = [stacks.module_of(frame) for frame in frames[users[-1] + 1 if users else 0 :]]
    named = (w for names, w in _LIBRARIES.items() if any(m.startswith(names) for m in modules))
    found = next(named, None)
    in_saver = any(
        frame.f_code.co_name in _SAVER_METHODS and "config" in frame.f_code.co_varnames[:2]
        for frame in frames
    )
    if in_saver and found is not None and found is not _CHECKPOINTER:
        return f"the checkpointer, which waits for {found[0]}", found[1]
    return _CHECKPOINTER if in_saver else found


def _peer(frames: list[FrameType]) -> str | None:
    with suppress(OSError):  # It is not connected, or has just been closed.
        address = blocking.peer_of(frames[-1]) if frames else None
        if isinstance(address, tuple):
            return f"{address[0]}:{address[1]}"
    return None


def _frames_with_awaits(activity: Activity) -> list[FrameType]:
    """Return its frames, and then those of the task or thread that it waits for, and so on."""
    frames, at = activity.frames(), activity.runs_on
    if not at or runtime.innermost.get(at, activity) is not activity:
        return frames
    for _ in range(_LONGEST_CHAIN):
        others = [o for o in contexts.waited_for(at) if o and o not in runtime.innermost]
        if not others:
            break
        at = others[0]
        frames += [f for f in stacks.frames_of(at) if stacks.origin(f.f_code.co_filename) != "ours"]
    return frames


def leaves(activity: Activity) -> list[Activity]:
    """Return the activities in progress, at or under this one, that have no child in progress."""
    family = [a for a in activity.family() if is_running(a)]
    return [a for a in family if not any(map(is_running, list(a.children)))]


def titled(activity: Activity, chain: list[str]) -> list[str]:
    """Return a chain with the names of the graphs, crews and subagents around it in front."""
    titles = [a.work.title for a in activity.lineage() if a is not activity and a.work.title]
    return [*(title for title in dict.fromkeys(reversed(titles)) if title not in chain), *chain]


def describe(kind: Kind, activity: Activity, detail: str, lasted: float, now: float) -> Incident:
    """Make an incident whose chain leads from `activity` to whatever it is stuck behind."""
    incident = Incident(kind, [], detail=detail, time_to_detect=lasted, fix=_ANY_FIX)
    visited: set[Owner] = set()
    at: Owner | None = (activity.runs_on, activity)
    with mutex:
        while at is not None and at not in visited and len(visited) < _LONGEST_CHAIN:
            visited.add(at)
            at = _follow(at, incident, now)
    caller = activity.parent
    if activity.work.kind == "model" and caller is not None and caller.work.kind == "node":
        # The name "model" alone would not say whose call it is.
        incident.chain[:0] = [] if caller.name == activity.name else [caller.name]
    incident.chain = titled(activity, incident.chain)
    return incident


def _follow(at: Owner, incident: Incident, now: float) -> Owner | None:
    """Add one owner to the incident, and return the next."""
    runs_on, activity = at
    party = Party(who(runs_on, activity))
    if activity and activity.work.kind == "model" and incident.chain[-1:] == [party.name]:
        # An agent's node and its call of the model have one name, so one line serves for both.
        party.holds = incident.parties.pop().holds
        incident.chain.pop()
    incident.chain.append(party.name)
    incident.parties.append(party)
    wait = runtime.waits.get(runs_on)
    if activity is not None:
        frames = activity.frames()
        held, wanted = runtime.hooks.locks_of(activity, frames) or ([], None)
        party.holds += held
        children = [child for child in list(activity.children) if is_running(child)]
        if children and not (wait and wait.activity is activity):
            child = min(children, key=lambda c: c.timer.progress)
            party.waits_for, party.waited = child.name, now - child.timer.started
            party.site = stacks.user_site(frames)
            return child.runs_on, child
        if wait is None:
            _fill_in(party, incident, activity, now)
            if wanted:
                party.waits_for, party.waited = wanted, now - activity.timer.progress
            return None
    if wait is None:
        return None
    party.waits_for, party.waited, party.site = wait.label, now - wait.began, wait.site
    incident.chain.append(wait.label)
    incident.resources.append(wait.label)
    following = next((v for v in wait.needs(View())[1] if isinstance(v, tuple) and v[0]), None)
    if following is None and (holders := wait.holders_elsewhere()):
        incident.chain.append(holders[0].name)
        incident.parties += holders
    return following


def _fill_in(party: Party, incident: Incident, activity: Activity, now: float) -> None:
    found = waiting_for(activity)
    party.note, party.site, party.stack = found.what, found.site, found.stack
    incident.fix = found.fix
    blocker = contexts.blocker_of(activity, now)
    if blocker is not None and within(activity, blocker):
        party.note, incident.fix = blocks_loop(activity.frames())


def blocks_loop(frames: list[FrameType]) -> tuple[str, str]:
    """Return the note and the fix for code that keeps its event loop from running."""
    # The loop itself may have been started by an import, so only what it has called is read.
    modules = map(stacks.module_of, reversed(frames))
    if "importlib._bootstrap" in takewhile(lambda name: not name.startswith("asyncio."), modules):
        return "blocks the event loop with an import", "import that module as the program starts."
    fix = "await that call, or move it to a thread with asyncio.to_thread."
    return "blocks the event loop", fix
