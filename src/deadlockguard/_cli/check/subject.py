"""What a target turns into."""

from typing import NamedTuple

from deadlockguard._model.topology import Place, Topology


class BadInput(Exception):
    """A target that cannot be checked. The message names the cause."""


class Subject(NamedTuple):
    """One graph, crew or Flow to check."""

    name: str
    topology: Topology
    place: Place
    """Where a finding is shown that has no place of its own."""
    app: object = None
    """The live object. Config files have none."""
