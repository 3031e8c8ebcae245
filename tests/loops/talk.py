"""Conversations that tests share."""

import itertools
import random
import string

ASKS = [
    "I need you to confirm the project scope before I can start.",
    "Before I begin, please tell me what the scope of the project is.",
    "Could you define the boundaries of this work first? Then I'll get going.",
    "I'm still waiting on a scope definition from your side.",
    "Once you specify what the project covers, I will start.",
    "Please settle the project's scope so that I may proceed.",
    "What exactly is in scope? I'll hold off until you say.",
    "Tell me the extent of the project and I'll kick off.",
]
REPLIES = [
    "I have to see your findings before I can fix the scope.",
    "Send me your research first, and then I'll decide what is in scope.",
    "The scope depends on your results, so please share them.",
    "Without your initial research I won't set any boundaries.",
    "Your findings come first; the scope follows from them.",
    "Give me the research results and I will define the scope.",
    "I'm waiting for your analysis before deciding the scope.",
    "Share what you found, then we can agree on the scope.",
]
NAMES = [
    "Alder",
    "Birch",
    "Cedar",
    "Dogwood",
    "Elm",
    "Fir",
    "Ginkgo",
    "Hazel",
    "Ironwood",
    "Juniper",
    "Larch",
    "Maple",
]


def said(agent, output, state="working", **more):
    return {"agent_id": agent, "state": state, "output": output, **more}


def dialogue(first, second, agents=("researcher", "reviewer")):
    pairs = zip(first, second, strict=True)
    return list(map(said, itertools.cycle(agents), itertools.chain.from_iterable(pairs)))


def prose(seed, words=20):
    """Made-up words that no other seed gives."""
    chance = random.Random(seed)
    return " ".join("".join(chance.choices(string.ascii_lowercase, k=7)) for _ in range(words))


def outcomes(run):
    return [(incident.kind, incident.action) for incident in run.incidents]
