"""What a target turns into."""

from pathlib import Path
from typing import NamedTuple

from deadlockguard._model.topology import Place, Topology


class BadTarget(Exception):
    """A target that cannot be checked. The message names the cause."""


class NotChecked(NamedTuple):
    """Something that was found and passed over. It is reported, and fails no check."""

    place: str
    reason: str
    #: This is the file of a graph that may yet be checked as a part of another target.
    graph_file: Path | None = None
    #: This is that graph's name, if importing the file makes it.
    graph_name: str | None = None

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


class Subject(NamedTuple):
    """One graph, crew or Flow to check."""

    name: str
    topology: Topology
    place: Place
    """A finding that has no place of its own is shown here."""
    app: object = None
    """This is the live object. Config files have none."""
