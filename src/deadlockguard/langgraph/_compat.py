"""Every use of LangGraph's and LangChain's private names. Each has a test of its own.

A "task" is one call of a node or of a `@task`, and `conf` is its `config["configurable"]`. Its
`runner` leads to the step that it is in, and to the "loop": LangGraph's object for the whole run.
"""

from __future__ import annotations

import copy
import ctypes
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache, partial
from importlib.metadata import version
from types import FrameType, SimpleNamespace
from typing import Any

from langchain_core.callbacks import CallbackManager
from langchain_core.runnables import Runnable, RunnableLambda, RunnableSequence
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.channels import NamedBarrierValue, NamedBarrierValueAfterFinish
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command, PregelExecutableTask, RetryPolicy

from deadlockguard.errors import GuardError


def _unsupported(what: object) -> GuardError:
    return GuardError(
        f"deadlockguard cannot guard graphs of langgraph {version('langgraph')}, whose internals "
        f"have changed ({what}). Upgrade deadlockguard, or install an earlier langgraph."
    )


try:
    from langgraph._internal import _constants as names
    from langgraph._internal._runnable import RunnableCallable, RunnableSeq
    from langgraph._internal._scratchpad import PregelScratchpad
    from langgraph.func import _TaskFunction
    from langgraph.graph._branch import BranchSpec
    from langgraph.pregel import _runner
    from langgraph.pregel._algo import LazyAtomicCounter
    from langgraph.pregel._call import identifier
    from langgraph.pregel._loop import PregelLoop
    from langgraph.pregel._read import DEFAULT_BOUND
    from langgraph.pregel._retry import _should_retry_on

    CALL, SEND, TASK_ID = names.CONFIG_KEY_CALL, names.CONFIG_KEY_SEND, names.CONFIG_KEY_TASK_ID
    RUNTIME, _PAD = names.CONFIG_KEY_RUNTIME, names.CONFIG_KEY_SCRATCHPAD
    INTERRUPT, PUSH = names.INTERRUPT, names.PUSH
except (ImportError, AttributeError) as error:
    raise _unsupported(error) from error

Conf = dict[str, Any]
Runner = dict[str, Any]


def _code(holder: object, function: str) -> Any:
    """Under any wrapper that a tracing library has put on it."""
    return getattr(inspect.unwrap(getattr(holder, function, print)), "__code__", None)


_STREAMS = (_code(Pregel, "stream"), _code(Pregel, "astream"))
_INVOKES = (_code(Pregel, "invoke"), _code(Pregel, "ainvoke"))
_CALLBACKS = _code(CallbackManager, "on_chain_start").co_filename

#: Functions, each with the attributes and variables that we rely on it to have or to use.
RELIED_ON: list[tuple[Any, str, str]] = [
    (Pregel, "stream", "self nodes callback_manager retry_policy accept_push"),
    (Pregel, "astream", "self nodes callback_manager retry_policy aaccept_push"),
    (Pregel, "invoke", "stream"),
    (Pregel, "ainvoke", "astream"),
    (PregelLoop, "__init__", "nodes input is_nested checkpointer checkpoint_config config"),
    (PregelLoop, "tick", "tasks step status checkpoint checkpoint_pending_writes"),
    (PregelLoop, "after_tick", "channels"),
    (PregelLoop, "put_writes", "task_id writes"),
    (_runner, "_call", "func input retry_policy futures schedule_task submit"),
    (_runner, "_acall", "func input retry_policy futures schedule_task submit loop"),
    (PregelScratchpad, "__init__", "interrupt_counter resume"),
    (LazyAtomicCounter, "__call__", "_counter count"),
    (RunnableSeq, "invoke", "steps get_child"),
    (RunnableSeq, "ainvoke", "steps get_child"),
    (RunnableCallable, "invoke", "func trace kwargs"),
    (BranchSpec, "run", "reader"),
    (BranchSpec, "_route", "path"),
    (BranchSpec, "_aroute", "path"),
    (ToolNode, "_func", "_run_one"),
    (ToolNode, "_afunc", "_arun_one"),
    (ToolNode, "_execute_tool_sync", "request invoke"),
    (ToolNode, "_execute_tool_async", "request ainvoke"),
    (ToolNode, "_parse_input", "input"),
    (ToolNode, "_combine_tool_outputs", "outputs input_type"),
]


@cache
def check() -> None:
    """Refuse a LangGraph in which a guard would silently do nothing."""
    for holder, function, needed in RELIED_ON:
        code = _code(holder, function)
        found = {*code.co_names, *code.co_varnames, *code.co_cellvars} if code else set()
        if missing := set(needed.split()) - found:
            raise _unsupported(f"{holder.__name__}.{function} lacks {', '.join(sorted(missing))}")


# Graphs that are about to run


def starting_graph(handler: FrameType) -> tuple[Any, FrameType] | None:
    """From inside `on_chain_start`: the graph that is starting and its frame, if it is a graph."""
    frame = handler.f_back
    while frame is not None and frame.f_code.co_filename == _CALLBACKS:
        frame = frame.f_back
    if frame is None or frame.f_code not in _STREAMS:
        return None
    return frame.f_locals["self"], frame


def is_invoked(stream: FrameType) -> bool:
    """Whether the graph's caller does nothing but wait for its end."""
    return stream.f_back is not None and stream.f_back.f_code in _INVOKES


def callbacks_of(stream: FrameType) -> Any:
    """The callback manager of that one call, from which those of its tasks are made."""
    return stream.f_locals["callback_manager"]


def run_instead(stream: FrameType, graph: Any) -> None:
    """Make this one call of `stream` go on with `graph` as its `self`, as a debugger would."""
    stream.f_locals["self"] = graph
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(stream), ctypes.c_int(0))


# Nodes


def has_code(node: Any) -> bool:
    return node.bound is not DEFAULT_BOUND


def nodes_of(builder: Any) -> dict[str, Any]:
    """A builder's nodes as a compiled graph has them, as far as their code and `timeout=` go."""
    default = builder._node_defaults.timeout
    return {
        name: SimpleNamespace(bound=spec.runnable, timeout=spec.timeout or default, subgraphs=[])
        for name, spec in builder.nodes.items()
    }


def name_like(wrapper: object, bound: Runnable[Any, Any]) -> None:
    """Give `wrapper` the same place in LangGraph's cache as `bound`."""
    if name := identifier(bound):
        wrapper.__module__, _, vars(wrapper)["__qualname__"] = name.rpartition(".")


def steps_of(bound: Any) -> list[Runnable[Any, Any]]:
    """LangGraph runs the steps of a sequence itself, so that they are traced as the node's."""
    return list(bound.steps) if isinstance(bound, RunnableSequence | RunnableSeq) else [bound]


def padded(first: Runnable[Any, Any], length: int) -> Runnable[Any, Any]:
    """`first` in the place of a sequence, so that the steps after it keep their numbers."""
    return first if length == 1 else RunnableSeq(first, *[_PASS] * (length - 1))


def _same(value: Any) -> Any:
    return value


_PASS = RunnableCallable(_same, trace=False, recurse=False)


def gathered(chunks: AsyncIterator[Any]) -> AsyncIterator[Any]:
    """A node's chunks added up into at most one, as its writers would get them."""
    return _PASS.atransform(chunks, {})


def sync_part(runnable: Any) -> Runnable[Any, Any] | None:
    """For a plain sync function, what LangGraph would run on the loop's pool when awaited."""
    if type(runnable) is not RunnableCallable or not _is_on_pool(runnable.afunc):
        return None
    part = copy.copy(runnable)
    part.recurse = False  # a runnable that it returns is awaited
    return part


def is_sync_only(runnable: Any) -> bool:
    """Whether awaiting `runnable` blocks the event loop, or queues for the loop's pool."""
    return type(runnable) in (RunnableCallable, RunnableLambda) and not vars(runnable).get("afunc")


def _is_on_pool(afunc: object) -> bool:
    return isinstance(afunc, partial) and afunc.func is run_in_executor


def function_of(runnable: Any) -> object:
    """The user's function in a node, router or tool, if it is just one."""
    fields = getattr(runnable, "__dict__", {})  # a wrapper's `__getattr__` may raise anything
    function = fields.get("func") or fields.get("afunc") or fields.get("coroutine")
    return function or (runnable._run if BaseTool in type(runnable).__mro__ else None)


def task_function(thing: object) -> tuple[Callable[..., Any], Any] | None:
    """The function and the `timeout=` of a `@task`."""
    return (thing.func, thing.timeout) if type(thing) is _TaskFunction else None


def retries(policy: RetryPolicy, error: Exception) -> bool:
    return _should_retry_on(policy, error)


# Routers


def branch_of(writer: Any) -> Any:
    """The conditional edge that one of a node's writers follows, if any: `.path` and `.ends`."""
    branch = getattr(getattr(writer, "func", None), "__self__", None)
    return branch if isinstance(branch, BranchSpec) else None


def with_path(writer: Any, path: Runnable[Any, Any]) -> Any:
    branch = branch_of(writer)._replace(path=path)
    writer = copy.copy(writer)
    writer.func, writer.afunc = branch._route, branch._aroute
    return writer


def wrapped(router: Any, around: Callable[..., Any], aaround: Callable[..., Any]) -> Any:
    """`router` with its functions passed to `around`, or to `aaround` with whether they are sync.

    What traces a router stays outside, where a handler expects to be called.
    """
    if type(router) is not RunnableCallable:
        invoke, ainvoke = partial(around, router.invoke), partial(aaround, router.ainvoke, False)
        return SimpleNamespace(invoke=invoke, ainvoke=ainvoke)
    func, afunc, router = router.func, router.afunc, copy.copy(router)
    router.func = func and partial(around, func)
    sync = _is_on_pool(afunc)
    router.afunc = afunc and partial(aaround, func if sync else afunc, sync)
    return router


def is_traced(router: Any) -> bool:
    """Whether `router` calls its function in a run, and with a current config, of its own."""
    return type(router) is RunnableCallable and bool(router.trace)


# Tools


def with_hooks(node: ToolNode, hooks: Any) -> ToolNode:
    """A copy of `node` whose calls go through `hooks`.

    `run` and `arun` enclose one call with its middleware and error handling, and `execute` gives
    the request that is carried out inside them.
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
    """What `node` would return for `state` if `answer` gave each call's message."""
    calls, shape = node._parse_input(state)
    return node._combine_tool_outputs([answer(call) for call in calls], shape)


def is_sync_tool(tool: BaseTool) -> bool:
    """Whether awaiting `tool` would only run it on the loop's pool."""
    kind = type(tool)
    if kind is StructuredTool or kind is Tool:
        return not getattr(tool, "coroutine", None)
    methods = ("ainvoke", "arun", "_arun")
    return all(getattr(kind, name, None) is getattr(BaseTool, name) for name in methods)


# A task and its run


def runner_of(call: Any) -> Runner:
    """What LangGraph has bound to a task's `CALL`. Its own `timeout=` puts that in a closure."""
    while type(call) is not partial:
        call = call.__closure__[call.__code__.co_freevars.index("call")].cell_contents
    return call.keywords


def _loop(runner: Runner) -> Any:
    return runner["schedule_task"].__self__


def nodes_and_step(runner: Runner) -> tuple[Any, int]:
    loop = runner["schedule_task"].__self__
    return loop.nodes, loop.step


def tasks(runner: Runner) -> list[PregelExecutableTask]:
    """Those of this step, whether they are waiting, running or done."""
    return list(_loop(runner).tasks.values())


def is_async(runner: Runner) -> bool:
    return "loop" in runner


def pooled(runner: Runner) -> list[PregelExecutableTask]:
    """The tasks of this step that have a slot, or are queued for one."""
    futures = runner["futures"]() or {}
    return [task for future, task in list(futures.items()) if task and not future.done()]


def max_concurrency(runner: Runner) -> int | None:
    return _loop(runner).config.get("max_concurrency") or None


def slots(runner: Runner) -> int | None:
    """How many tasks can run at once, if there is a limit."""
    submit = _loop(runner).submit
    if runner["submit"]() != submit:  # a server has put in a pool of its own
        return None
    return max_concurrency(runner) if is_async(runner) else submit.__self__.executor._max_workers


def uncache(runner: Runner, task_id: str) -> None:
    if task := _loop(runner).tasks.get(task_id):
        object.__setattr__(task, "cache_key", None)


def has_run(runner: Runner, node: str) -> bool:
    """Whether `node` has finished on this thread, in this invocation or an earlier one."""
    now = any(task.name == node and task.writes for task in tasks(runner))
    return now or bool(_loop(runner).checkpoint["versions_seen"].get(node))


def half_filled_joins(runner: Runner) -> Iterator[tuple[str, list[str], list[str]]]:
    """Once a run is done: each such join's target, the sources that came and those that did not."""
    loop = _loop(runner)
    for name, join in loop.channels.items() if loop.status == "done" else ():
        is_join = type(join) in (NamedBarrierValue, NamedBarrierValueAfterFinish)
        if is_join and name.startswith("join:") and join.seen and join.seen != join.names:
            yield name.rpartition(":")[2], sorted(join.seen), sorted(join.names - join.seen)


# Interrupts


def questions(conf: Conf) -> tuple[int, int]:
    """How often a task has called `interrupt`, and for how many of those it has an answer."""
    pad = conf[_PAD]
    counter = pad.interrupt_counter._counter
    if counter is None:
        return 0, 0
    return int(repr(counter.__self__)[len("count(") : -1]), len(pad.resume)  # not moving it on


def ask_again(conf: Conf, *answers: Any) -> None:
    """Let a task that is about to start afresh get its answers from the first, with any more."""
    object.__setattr__(conf[_PAD], "interrupt_counter", LazyAtomicCounter())
    conf[_PAD].resume.extend(answers)


def is_nested(runner: Runner) -> bool:
    """Whether the graph runs on the thread of another, to which its interrupts go on."""
    return bool(_loop(runner).is_nested)


def checkpoint_of(runner: Runner) -> tuple[Any, Any]:
    """The run's checkpointer or None, and the config of its latest checkpoint."""
    return _loop(runner).checkpointer, _loop(runner).checkpoint_config


def being_answered(runner: Runner) -> list[str]:
    """In a run's first step: the ids of the interrupts that its input resumes."""
    loop = _loop(runner)
    answer = loop.input.resume if isinstance(loop.input, Command) else None
    writes = [value for _, to, value in loop.checkpoint_pending_writes if to == INTERRUPT]
    asked = [interrupt.id for interrupts in writes for interrupt in interrupts]
    named = [each for each in asked if isinstance(answer, dict) and each in answer]
    return [] if answer is None else named or asked


def write_once(runner: Runner, key: str, write: tuple[str, Any]) -> None:
    """Save a pending write under `key`, when and as the run saves those of its tasks."""
    loop = _loop(runner)
    if all(pending[0] != key for pending in loop.checkpoint_pending_writes):
        loop.put_writes(key, [write])
