"""Finds prompts that tell agents to wait for each other."""

from collections.abc import Mapping
from typing import Any

from deadlockguard._model.findings import Finding, Report
from deadlockguard._static.prompts.rings import PromptWait, rings

__all__ = ["lint_prompts"]


def lint_prompts(prompts: Mapping[str, str], *, llm: Any = None) -> Report:
    """Warn of each ring of agents whose prompts tell them to wait for one another.

    `prompts` maps an agent's name to its prompt. They are read offline, as English, unless `llm`
    is a LangChain chat model: then the model lists the waits, and each must quote its prompt.
    """
    _check(prompts, llm)
    if len(prompts) < 2:
        return Report()
    waits = _by_model(prompts, llm) if llm is not None else None
    if waits is None:
        waits = _by_grammar(prompts)
    return Report([_finding(ring) for ring in rings(waits)])


def _check(prompts: Mapping[str, str], llm: Any) -> None:
    if not isinstance(prompts, Mapping):
        raise TypeError(
            f"prompts must map agents' names to text, not be a {type(prompts).__name__}"
        )
    for agent, prompt in prompts.items():
        if not isinstance(agent, str) or not isinstance(prompt, str):
            raise TypeError(
                f"an agent's name and prompt must be text, but {agent!r} "
                f"maps to a {type(prompt).__name__}"
            )
    if llm is not None and not hasattr(llm, "invoke"):
        raise TypeError(f"llm must be a LangChain chat model, not a {type(llm).__name__}")


# The readers are imported on first use, because compiling their patterns takes a while.
def _by_model(prompts: Mapping[str, str], llm: Any) -> list[PromptWait] | None:
    from deadlockguard._static.prompts.model import ask_for_waits

    return ask_for_waits(prompts, llm)


def _by_grammar(prompts: Mapping[str, str]) -> list[PromptWait]:
    from deadlockguard._static.prompts.grammar import may_have_ring

    if not may_have_ring(prompts.values()):
        return []
    from deadlockguard._static.prompts.waits import read_waits

    return read_waits(prompts)


def _finding(ring: list[PromptWait]) -> Finding:
    agents = [wait.agent for wait in ring]
    chain = [*agents, agents[0]]
    edges = "; ".join(f'{wait.agent} waits for {wait.awaited} ("{wait.quote}")' for wait in ring)
    return Finding(
        rule="prompt-wait-cycle",
        level="warning",
        nodes=agents,
        message=f"Prompts tell agents to wait for each other: {' → '.join(chain)}. {edges}.",
        chain=chain,
        fix=(
            f"Fix an order, such as {agents[0]} before {agents[1]}; or give one wait a deadline "
            "with a fallback; or let one agent go ahead on a declared guess; or route requests "
            "through the manager. deadlockguard.clauses has the wording to add to a prompt: "
            "go_first(), deadline(), declared_guess(), through_manager()."
        ),
    )
