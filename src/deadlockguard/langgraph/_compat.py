"""The adapter's uses of LangGraph's and LangChain's private names, grouped into capabilities.

Only replacing a node's code is required. Where a release has moved something else, that capability
goes off with one warning that says what is lost, and the rest of the guard goes on working.

A capability is probed by trying it. `missing` tries those that need no run. The others are tried on
each real run, because a run made only for probing would show up in the user's traces.

In this module, a "task" is one call of a node or of a `@task`, and `conf` is its
`config["configurable"]`. Its `runner` leads to the step that it is in, and to the "loop", which is
LangGraph's object for the whole run.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import Runnable, RunnableLambda, RunnableSequence
from langchain_core.runnables.config import run_in_executor
from langgraph.channels import NamedBarrierValue, NamedBarrierValueAfterFinish
from langgraph.func import task
from langgraph.graph import END, START, StateGraph
from langgraph.pregel import NodeBuilder, Pregel
from langgraph.types import Command, PregelExecutableTask
from langgraph.version import __version__

from deadlockguard.errors import GuardError
from deadlockguard.langgraph import _optional

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool
    from langgraph.prebuilt import ToolNode

Conf = dict[str, Any]
Runner = dict[str, Any]

# These are keys of `conf`.
CALL, SEND, READ = "__pregel_call", "__pregel_send", "__pregel_read"
RUNTIME, _SCRATCHPAD = "__pregel_runtime", "__pregel_scratchpad"
# These are stored in checkpoints and traces, so LangGraph cannot rename them.
INTERRUPT, RESUME, ERROR = "__interrupt__", "__resume__", "__error__"
PUSH, SENDS = "__pregel_push", "__pregel_tasks"


class Capability(Enum):
    """An optional part of the adapter. Its value says what is lost without it."""

    ROUTERS = "a router has no deadline, and a route to an unknown node is not reported"
    TOOLS = "the calls of a ToolNode take neither the graph's timeout nor its fallback one by one"
    TASKS = "a @task has no policy of its own, and counts as part of the node that calls it"
    SCHEDULER = (
        "deadlocks through a step barrier or a full pool and half-filled joins are not found, "
        "and a fallback's result may be cached"
    )
    INTERRUPTS = "a swallowed interrupt() is not reported, and Person(needs=) has no effect"
    CHANNELS = "a stopped node may still write, and a stop may leave a tool call with no result"
    CHECKPOINTS = "checkpointer calls have no deadline, and a stop may leave a tool call open"
    CACHE = "guarded and unguarded runs do not share cached results"


@cache
def warn_of(capability: Capability) -> None:
    logging.getLogger("deadlockguard").warning(
        "The %r capability is off with langgraph %s, whose internals have changed: %s. "
        "Upgrade deadlockguard to get it back.",
        *(capability.name.lower(), __version__, capability.value),
    )


def has(capability: Capability) -> bool:
    return capability not in missing()


def require(capability: Capability, setting: str) -> None:
    if not has(capability):
        raise GuardError(
            f"{setting} may need the {capability.name.lower()!r} capability, which is off with "
            f"langgraph {__version__}. Upgrade deadlockguard, or remove that setting."
        )


def missing() -> frozenset[Capability]:
    """Return the capabilities that are known to be off before any graph runs."""
    return _missing(_optional.find("ToolNode") is not None)


@cache
def _missing(has_tool_node: bool) -> frozenset[Capability]:
    if not _passes(_probe_nodes):
        raise GuardError(
            f"deadlockguard cannot guard the nodes of langgraph {__version__}, whose internals "
            "have changed. Upgrade deadlockguard, or install an earlier langgraph 1.x."
        )
    probes = {
        Capability.ROUTERS: _probe_routers,
        Capability.TOOLS: lambda: not has_tool_node or _probe_tools(),
        Capability.TASKS: lambda: task_function(task(_same)) == (_same, None),
        Capability.CHECKPOINTS: lambda: callable(Pregel._defaults),
        Capability.CACHE: lambda: _identifier()(_same) == f"{__name__}._same",
    }
    off = [capability for capability, probe in probes.items() if not _passes(probe)]
    for capability in off:
        warn_of(capability)
    return frozenset(off)


def _passes(probe: Callable[[], object]) -> bool:
    try:
        return bool(probe())
    except Exception:
        return False


def _same(value: Any) -> Any:
    return value


def _sample_builder() -> Any:
    builder: Any = StateGraph(dict)
    return builder.add_node("node", _same).add_edge(START, "node")


def _probe_nodes() -> bool:
    code = RunnableLambda(_same)
    node = _sample_builder().compile().nodes["node"].copy({"bound": code})
    return has_code(node) and node.node.steps[0] is code and bool(node.flat_writers)


def _probe_routers() -> bool:
    graph = _sample_builder().add_conditional_edges("node", _same, [END]).compile()
    writer, path = graph.nodes["node"].writers[-1], RunnableLambda(_same)
    branch = branch_of(with_path(writer, path))
    return branch.path is path and END in branch.ends


def _probe_tools() -> bool:
    node = _optional.find("ToolNode")([])
    with_hooks(node, SimpleNamespace(run=_same, arun=_same, execute=_same))
    methods = node._execute_tool_sync, node._execute_tool_async
    takes_request = all(next(iter(inspect.signature(m).parameters)) == "request" for m in methods)
    calls = [{"type": "tool_call", "name": "tool", "args": {}, "id": "1"}]
    return takes_request and answer_each(node, calls, _same) == {"messages": calls}


# Nodes


@cache
def _no_code() -> object:
    return NodeBuilder().subscribe_only("input").build().bound


def has_code(node: Any) -> bool:
    return node.bound is not _no_code()


def nodes_of(builder: Any) -> dict[str, Any]:
    """Return a builder's nodes as a compiled graph has them, with their code and `timeout=`."""
    default = getattr(getattr(builder, "_node_defaults", None), "timeout", None)
    return {
        name: SimpleNamespace(
            bound=spec.runnable, timeout=getattr(spec, "timeout", None) or default, subgraphs=[]
        )
        for name, spec in builder.nodes.items()
    }


@cache
def _identifier() -> Any:
    return import_module("langgraph.pregel._call").identifier


def name_like(wrapper: object, bound: Runnable[Any, Any]) -> None:
    """Give `wrapper` the same place in LangGraph's cache as `bound`."""
    if has(Capability.CACHE) and (name := _identifier()(bound)):
        wrapper.__module__, _, vars(wrapper)["__qualname__"] = name.rpartition(".")


def steps_of(bound: Any) -> list[Runnable[Any, Any]]:
    """Return the steps of a sequence, which LangGraph runs itself and traces as the node's."""
    kind = type(bound)
    is_sequence = RunnableSequence in kind.__mro__ or kind.__name__ == "RunnableSeq"
    return list(bound.steps) if is_sequence else [bound]


def is_function(runnable: object) -> bool:
    """Tell whether `runnable` is LangGraph's own wrapper of a plain function."""
    return type(runnable).__name__ == "RunnableCallable"


def is_on_executor(afunc: object) -> bool:
    """Tell whether `afunc` only hands a sync function to the event loop's executor."""
    return isinstance(afunc, partial) and afunc.func is run_in_executor


def sync_part(runnable: Any) -> Runnable[Any, Any] | None:
    """Return what LangGraph runs on the loop's executor when a sync function is awaited."""
    if not is_function(runnable) or not is_on_executor(runnable.afunc):
        return None
    part = copy.copy(runnable)
    part.recurse = False  # A runnable that the function returns is awaited on the loop.
    return part  # type: ignore[no-any-return]


def is_sync_only(runnable: Any) -> bool:
    """Tell whether awaiting `runnable` blocks the event loop, or a thread of its executor."""
    is_wrapper = is_function(runnable) or type(runnable) is RunnableLambda
    return is_wrapper and not vars(runnable).get("afunc")


def function_of(runnable: Any) -> object:
    """Return the user's function in a node, router or tool, if there is just one."""
    fields = getattr(runnable, "__dict__", {})  # A wrapper's `__getattr__` may raise anything.
    function = fields.get("func") or fields.get("afunc") or fields.get("coroutine")
    return function or (runnable._run if _optional.is_a(runnable, "BaseTool") else None)


def task_function(thing: Any) -> tuple[Callable[..., Any], Any] | None:
    """Return the function and the `timeout=` of a `@task`."""
    if type(thing).__module__ != task.__module__ or not hasattr(thing, "clear_cache"):
        return None
    return thing.func, getattr(thing, "timeout", None)


def wrap_checkpointer(graph: Any, original: Any, wrap: Callable[[Any], Any]) -> None:
    """Pass the values that a run of `graph` resolves, its checkpointer among them, to `wrap`."""
    resolve = original._defaults
    graph._defaults = lambda *args, **kwargs: tuple(map(wrap, resolve(*args, **kwargs)))


# Routers


def branch_of(writer: Any) -> Any:
    """Return the conditional edge that a node's writer follows, if any."""
    branch = getattr(getattr(writer, "func", None), "__self__", None)
    return branch if isinstance(branch, tuple) and hasattr(branch, "path") else None


def with_path(writer: Any, path: Runnable[Any, Any]) -> Any:
    branch = branch_of(writer)._replace(path=path)
    writer = copy.copy(writer)
    writer.func, writer.afunc = branch._route, branch._aroute
    return writer


# Tools


def with_hooks(node: ToolNode, hooks: Any) -> ToolNode:
    """Return a copy of `node` whose calls go through `hooks`.

    `run` and `arun` enclose one call with its middleware and error handling. `execute` is given
    the request inside them, which is where the public `wrap_tool_call` cannot reach.
    """
    new: Any = copy.copy(node)
    for name in ("func", "afunc"):
        method = getattr(node, name)
        if getattr(method, "__self__", None) is node:
            setattr(new, name, method.__func__.__get__(new))
    new._run_one = partial(hooks.run, new._run_one)
    new._arun_one = partial(hooks.arun, new._arun_one)
    new._execute_tool_sync = partial(hooks.execute, new._execute_tool_sync)
    new._execute_tool_async = partial(hooks.execute, new._execute_tool_async)
    return new  # type: ignore[no-any-return]


def answer_each(node: ToolNode, state: Any, answer: Callable[[Any], Any]) -> Any:
    """Return what `node` would return for `state` if `answer` gave each call's message."""
    calls, shape = node._parse_input(state)
    return node._combine_tool_outputs([answer(call) for call in calls], shape)


def awaits_invoke(tool: BaseTool) -> bool:
    """Tell whether awaiting `tool` only runs its `invoke` on the loop's executor."""
    is_plain = type(tool) in (_optional.find("StructuredTool"), _optional.find("Tool"))
    return is_plain and not getattr(tool, "coroutine", None)


def is_sync_tool(tool: BaseTool) -> bool:
    """Tell whether `tool` has no async code of its own."""
    base, methods = _optional.find("BaseTool"), ("ainvoke", "arun", "_arun")
    inherits = all(getattr(type(tool), name, None) is getattr(base, name) for name in methods)
    return inherits or awaits_invoke(tool)


def mcp_name(tool: BaseTool) -> str | None:
    """Return the name that an MCP tool has on its server, without the client's prefix."""
    function = vars(tool).get("coroutine")
    if not getattr(function, "__module__", "").startswith("langchain_mcp_adapters"):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))  # type: ignore[union-attr]
    return getattr(cells["tool"].cell_contents, "name", None) if "tool" in cells else None


# A task and its run

_RUNNER_KEYS = frozenset(("schedule_task", "futures", "submit"))
_LOOP_FIELDS = (
    *("nodes", "tasks", "config", "submit", "status", "channels", "input", "is_nested"),
    *("checkpoint", "checkpointer", "checkpoint_config", "checkpoint_pending_writes", "put_writes"),
)


def runner_of(call: Any) -> Runner | None:
    """Return what LangGraph has bound to a task's `CALL`, or None if that has changed."""
    try:
        while type(call) is not partial:  # LangGraph's own `timeout=` puts it in a closure.
            call = call.__closure__[call.__code__.co_freevars.index("call")].cell_contents
    except (AttributeError, TypeError, ValueError):
        return None
    return call.keywords


def is_readable(runner: Runner | None) -> bool:
    """Tell whether the functions below can read `runner`."""
    if runner is None or not runner.keys() >= _RUNNER_KEYS:
        return False
    loop = getattr(runner["schedule_task"], "__self__", None)
    return all(hasattr(loop, name) for name in _LOOP_FIELDS)


def _loop(runner: Runner) -> Any:
    return runner["schedule_task"].__self__


def nodes_in(runner: Runner) -> dict[str, Any]:
    return _loop(runner).nodes  # type: ignore[no-any-return]


def runtime_of(runner: Runner) -> Any:
    return _loop(runner).config.get("configurable", {}).get(RUNTIME)


def tasks(runner: Runner) -> list[PregelExecutableTask]:
    """Return the tasks of this step, whether they are waiting, running or done."""
    return list(_loop(runner).tasks.values())


def event_loop(runner: Runner) -> Any:
    """Return the event loop of an async run, or None."""
    return runner.get("loop")


def pooled(runner: Runner) -> list[PregelExecutableTask]:
    """Return the tasks of this step that have a slot, or are queued for one."""
    futures = runner["futures"]() or {}
    return [task for future, task in list(futures.items()) if task and not future.done()]


def max_concurrency(runner: Runner) -> int | None:
    return _loop(runner).config.get("max_concurrency") or None


def slots(runner: Runner) -> int | None:
    """Return how many tasks can run at once, if there is a limit."""
    submit = _loop(runner).submit
    if runner["submit"]() != submit:  # A server has put in a pool of its own.
        return None
    if event_loop(runner):
        return max_concurrency(runner)
    size = getattr(getattr(submit.__self__, "executor", None), "_max_workers", None)
    return size and size - _is_stream_in_pool(runner)


def _is_stream_in_pool(runner: Runner) -> bool:
    """Tell whether a thread of the pool is asleep until the run streams something.

    Before LangGraph 1.3, a sync stream of messages or custom data waits for its next chunk there.
    """
    loop = _loop(runner)
    try:
        sleepers = loop.stream.__call__.__self__._count._cond._waiters
        return bool(sleepers) and any(
            future in loop.submit.__self__.tasks
            for future, task in list((runner["futures"]() or {}).items())
            if task is None
        )
    except AttributeError:
        return False


def stream_takes_a_slot(graph: Any, options: dict[str, Any]) -> bool:
    """Tell whether a sync run with these keywords would wait for its chunks in its own pool."""
    if not __version__.startswith(("1.0.", "1.1.", "1.2.")):
        return False
    modes = options.get("stream_mode") or ()
    modes = {modes} if isinstance(modes, str) else set(modes)
    return bool(graph.stream_eager or options.get("subgraphs") or modes & {"messages", "custom"})


def uncache(runner: Runner, task_id: str) -> None:
    if task := _loop(runner).tasks.get(task_id):
        object.__setattr__(task, "cache_key", None)


def has_run(runner: Runner, node: str) -> bool:
    """Tell whether `node` has finished on this thread, in this invocation or an earlier one."""
    now = any(task.name == node and task.writes for task in tasks(runner))
    return now or bool(_loop(runner).checkpoint["versions_seen"].get(node))


def half_filled_joins(runner: Runner) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield each such join's target, the sources that came, and those that did not."""
    loop = _loop(runner)
    for name, join in loop.channels.items() if loop.status == "done" else ():
        is_join = type(join) in (NamedBarrierValue, NamedBarrierValueAfterFinish)
        if is_join and name.startswith("join:") and join.seen and join.seen != join.names:
            yield name.rpartition(":")[2], sorted(join.seen), sorted(join.names - join.seen)


# Interrupts


class _QuestionCounter:
    """Stands for LangGraph's counter of `interrupt` calls, which cannot be read."""

    asked = 0

    def __init__(self, next_index: Callable[[], int]) -> None:
        self._next_index = next_index

    def __call__(self) -> int:
        index = self._next_index()
        self.asked = index + 1
        return index


def count_questions(conf: Conf) -> None:
    """Start to count the `interrupt` calls of a task."""
    pad = conf.get(_SCRATCHPAD)
    counter = getattr(pad, "interrupt_counter", None)
    if counter is None or not hasattr(pad, "resume"):
        warn_of(Capability.INTERRUPTS)
    elif type(counter) is not _QuestionCounter:
        object.__setattr__(pad, "interrupt_counter", _QuestionCounter(counter))


def questions(conf: Conf) -> tuple[int, int]:
    """Return how often a task has called `interrupt`, and how many answers it has."""
    pad: Any = conf.get(_SCRATCHPAD)
    asked = getattr(getattr(pad, "interrupt_counter", None), "asked", 0)
    return (asked, len(pad.resume)) if asked else (0, 0)


def ask_again(conf: Conf, *answers: Any) -> None:
    """Let a task that starts afresh get its answers from the first, followed by `answers`."""
    if questions(conf)[0]:
        pad = conf[_SCRATCHPAD]
        object.__setattr__(pad, "interrupt_counter", _QuestionCounter(itertools.count().__next__))
        pad.resume.extend(answers)


def is_nested(runner: Runner) -> bool:
    """Tell whether the graph runs on the thread of another, to which its interrupts go on."""
    return bool(_loop(runner).is_nested)


def checkpoint_of(runner: Runner) -> tuple[Any, Any]:
    """Return the run's checkpointer or None, and the config of its latest checkpoint."""
    return _loop(runner).checkpointer, _loop(runner).checkpoint_config


def being_answered(runner: Runner) -> list[str]:
    """Return the ids of the interrupts that a run's input resumes. Call it in the first step."""
    loop = _loop(runner)
    answer = loop.input.resume if isinstance(loop.input, Command) else None
    if answer is None:
        return []
    writes = [value for _, to, value in loop.checkpoint_pending_writes if to == INTERRUPT]
    asked = [interrupt.id for interrupts in writes for interrupt in interrupts]
    return [each for each in asked if isinstance(answer, dict) and each in answer] or asked


def written_keys(runner: Runner) -> set[str]:
    """Return the keys of the pending writes of the run's latest checkpoint."""
    return {pending[0] for pending in _loop(runner).checkpoint_pending_writes}


def write_once(runner: Runner, key: str, write: tuple[str, Any]) -> None:
    """Save a pending write under `key`, when and as the run saves those of its tasks."""
    if key not in written_keys(runner):
        _loop(runner).put_writes(key, [write])
