"""Puts users' names and objects into messages, where they must not act as control codes."""


def printable(text: str) -> str:
    """Return `text` on one line, with its control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def kind_of(thing: object) -> str:
    """Return what an error calls an object that is of no use to us: "a dict", "the class Crew"."""
    if isinstance(thing, type):
        return f"the class {thing.__name__}"
    name = type(thing).__name__
    return f"an {name}" if name[:1].lower() in "aeio" else f"a {name}"
