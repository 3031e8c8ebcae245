"""Keeps users' names and text from acting as terminal or log control codes."""


def printable(text: str) -> str:
    """Return `text` on one line, with its control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
