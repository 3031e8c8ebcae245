"""`deadlockguard check`: static checks before deploy."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

from deadlockguard._api.validation import read_topology, report_on
from deadlockguard._cli.check import mermaid, targets
from deadlockguard._cli.check.formats import FORMATS, Results
from deadlockguard._cli.check.search import Found, Importable
from deadlockguard._cli.check.subject import BadTarget, NotChecked, Subject
from deadlockguard._cli.check.timeouts import missing_timeouts
from deadlockguard._model.findings import Finding, Report
from deadlockguard._model.text import printable
from deadlockguard._model.topology import Topology
from deadlockguard._static.rules import RULES
from deadlockguard.errors import GuardError

_Shape = dict[str, list[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="module:attr, file.py:attr, langgraph.json, a CrewAI project or config folder, or a "
        "JSON edge list (default: the project in the current folder)",
    )
    add("--format", choices=FORMATS, default="text")
    add("--strict", action="store_true", help="fail on warnings too")
    add("--acyclic", action="store_true", help="make any cycle an error")
    add("--allow", action="append", default=[], choices=RULES, metavar="RULE", help="let RULE pass")
    add("--require-timeouts", action="store_true", help="fail on any node or task with no deadline")
    add(
        "--skip-unknown",
        action="store_true",
        help="pass over a named file that belongs to another tool, as a pre-commit hook must",
    )
    add(
        "--draw",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write a Mermaid chart with the faults marked (default: to standard output)",
    )


def run(args: argparse.Namespace) -> int:
    # In `check --draw app.py:graph` the word is a target, and must never be overwritten.
    if args.draw not in (None, "-") and targets.looks_like_one(args.draw):
        args.targets.insert(0, args.draw)
        args.draw = "-"
    results = Results(args.strict)
    checked = []
    for subject in _subjects(args.targets or ["."], args.skip_unknown, results):
        findings = report_on(subject.topology, acyclic=args.acyclic, allow=args.allow).findings
        if args.require_timeouts:
            with _noting_problems(results):
                findings += missing_timeouts(subject)
        report = Report([_placed(finding, subject) for finding in findings])
        results.reports.append((subject.name, report))
        checked.append((subject.name, subject.topology, report))
    if args.draw and checked:
        with _noting_problems(results):
            _write(mermaid.draw(checked), args.draw)
    for line in FORMATS[args.format](results):
        print(line, file=sys.stderr if args.draw == "-" else sys.stdout)
    for problem in results.problems:
        print(f"deadlockguard check: {printable(problem)}", file=sys.stderr)
    return results.status


def _subjects(words: list[str], skip_unknown: bool, results: Results) -> list[Subject]:
    """Read every target that can be read, so that one bad file hides no other's findings."""
    expanded: list[Found] = []
    for word in words:
        with _noting_problems(results):
            expanded += targets.expand(word, skip_unknown)
    subjects: dict[tuple[str, str], Subject] = {}
    passed_over: list[NotChecked] = []
    imported: dict[str, dict[str, object]] = {}
    for target in dict.fromkeys(expanded):
        with _noting_problems(results):
            for read in targets.read(target):
                if isinstance(read, BadTarget):
                    results.problems.append(str(read))
                elif isinstance(read, NotChecked):
                    passed_over.append(read)
                else:
                    subjects[read.name, read.place.file] = read
                    imported |= _imported_files() if read.app is not None else {}
    shapes = [shape for subject in subjects.values() for shape in _shapes(subject.topology)]
    results.not_checked = [str(n) for n in passed_over if not _is_covered(n, imported, shapes)]
    if not subjects and not results.problems and any(isinstance(t, Importable) for t in expanded):
        results.problems.append("Nothing could be checked.")
    return list(subjects.values())


def _imported_files() -> dict[str, dict[str, object]]:
    """Return the variables of each file that has been imported."""
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    return {str(variables.get("__file__")): variables for variables in modules}


def _is_covered(
    note: NotChecked, imported: dict[str, dict[str, object]], shapes: list[_Shape]
) -> bool:
    """Graphs are compared by shape, since compiling, configuring and guarding each make a copy."""
    variables = imported.get(str(note.graph_file.resolve())) if note.graph_file else None
    if variables is None:
        return False
    if note.graph_name is None:
        return True  # A function makes it, and we cannot tell whether a target called that.
    try:
        return read_topology(variables.get(note.graph_name)).successors() in shapes
    except (TypeError, ValueError, GuardError):
        return False


def _shapes(topology: Topology) -> list[_Shape]:
    """Return the links of a graph and of each of its subgraphs, which may recur."""
    found = [topology]
    for each in found:
        children = chain.from_iterable(each.children.values())
        found += (child for child in children if not any(child is known for known in found))
    return [each.successors() for each in found]


@contextmanager
def _noting_problems(results: Results) -> Iterator[None]:
    try:
        yield
    except BadTarget as problem:
        results.problems.append(str(problem))


def _placed(finding: Finding, subject: Subject) -> Finding:
    """Give every finding a file, relative to the current folder as annotations need it."""
    file, line = (finding.file, finding.line) if finding.file else subject.place
    path = Path(os.path.abspath(file))
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return replace(finding, file=shown.as_posix(), line=line)


def _write(chart: str, file: str) -> None:
    if file == "-":
        sys.stdout.write(chart)
        return
    try:
        Path(file).write_text(
            f"```mermaid\n{chart}```\n" if file.endswith(".md") else chart, "utf-8"
        )
    except OSError as error:
        raise BadTarget(f"--draw: cannot write {file}: {error.strerror}.") from error
