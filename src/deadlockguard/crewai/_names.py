"""Names tasks, agents and tools as their author wrote them.

Names go into incidents, so they must never hold a kickoff's inputs, a model's text or the command
line of an MCP server. CrewAI puts all three into the names that it uses itself.
"""

from __future__ import annotations

from typing import Any

from crewai import Crew, Task

from deadlockguard.crewai import _compat

_WORDS = 6
_KEPT = "_deadlockguard_name"


def name_of(member: Any) -> str:
    """Return an agent's role, or a task's name or else the first words of its description."""
    kept: tuple[str, str] | None = _compat.note(member, _KEPT)
    written = _as_written(member)
    return kept[1] if kept is not None and kept[0] == written else written


def _as_written(member: Any) -> str:
    if not isinstance(member, Task):
        return _compat.written_role(member).strip()
    description = _compat.written_description(member)
    if member.name and member.name not in (member.description, description):
        return member.name
    return " ".join(description.split(maxsplit=_WORDS)[:_WORDS])


def keep_name(member: Any, name: str) -> None:
    """Go on calling `member` by `name`, although CrewAI has filled in or added to its text."""
    if (written := _as_written(member)) != name:
        _compat.notes(member)[_KEPT] = written, name


def tool_name(tool: Any) -> str:
    """Return a tool's name. That of an MCP tool is given without its server's."""
    return str(getattr(tool, "original_tool_name", None) or tool.name)


def agents_of(crew: Crew) -> list[Any]:
    members = [*crew.agents, *(task.agent for task in crew.tasks), crew.manager_agent]
    return list({id(agent): agent for agent in members if agent is not None}.values())
