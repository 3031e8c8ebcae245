"""Shows a validation's findings as text that a test can compare."""

from deadlockguard import validate


def found(app, **options):
    """Return the findings as text, like "error dead-join: c a b"."""
    findings = validate(app, **options).findings
    assert all(finding.message and finding.fix for finding in findings)
    return [f"{f.level} {f.rule}: {' '.join(f.nodes)}" for f in findings]
