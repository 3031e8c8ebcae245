"""One team, in each framework, with scripted models.

The manager approves spending once it has the analysis. The analyst needs the executor's figures
for that, and the executor buys no figures without the manager's approval.

Each module has `broken()`, which validation refuses, and `deadlocked()`, which returns a result.
"""

CACHED_FIGURES = "last week's figures"
ANALYSIS = "Demand is up 4% on {}."
DECISION = "Approved. {}"
