"""What `deadlockguard demo` shows, in each framework, with scripted models.

The `*_agent` modules hold a support agent on a real client. The `*_team` modules hold a team in
which the manager approves spending once it has the analysis. The analyst needs the executor's
figures for that, and the executor buys no figures without the manager's approval.

Each team has `broken()`, which validation refuses, and `deadlocked()`, which returns a result.
"""

CACHED_FIGURES = "last week's figures"
ANALYSIS = "Demand is up 4% on {}."
DECISION = "Approved. {}"

# The demo needs no network, so the frameworks must not reach for one.
OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_TESTING": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
