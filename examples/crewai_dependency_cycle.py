"""The first task waits for an approval that only the second, which follows it, can give."""

from crewai import Crew
from crewai.tools import tool

import deadlockguard as dg
from deadlockguard.demo.scripted import agent, task


@tool
def gather() -> str:
    """Gather sources, once the scope is agreed."""
    # The default is the way out: if waiting is in vain, go ahead on a declared guess.
    scope = dg.wait_for("scope", by="review", default="a guessed scope")
    return f"three sources for {scope}"


researcher, reviewer = agent("researcher", uses=gather), agent("reviewer", "approved")
tasks = [task("research", researcher), task("review", reviewer)]

crew = dg.guard(Crew(agents=[researcher, reviewer], tasks=tasks))
print([output.raw for output in crew.kickoff().tasks_output])
