"""Cuts a prompt into sentences, and a phrase into stems that can be compared."""

import re
import textwrap
from functools import lru_cache

# No pattern sees more than one sentence, so this cap keeps the whole lint linear.
_LONGEST = 500

NOT = r"(?:\b(?:not|never|no|nothing|none|cannot|nor|neither|nobody|dont|cant)\b|n't\b)"

_BREAK = re.compile(
    r"""(?<=[.!?;])(?<!\d\.)(?<!e\.g\.)(?<!i\.e\.)["')*]{0,3}\s  # a stop, but no list number
      | (?<=\w\w\d\.|\W\d\d\.|\d\d\d\.)\s | (?<=\w\s\d\.)\s | \s(?=\(?\d[.)]\s[A-Z])
      | \n(?=[ \t]{0,20}(?:\n|[-*•\#]|\d{1,2}[.)]))             # a blank line or a list item
      | (?<!\bthe)(?<!\bfor)(?<!\bfrom)(?<!\buntil)(?<!,)\n(?=[ \t]{0,20}[A-Z][a-z]{0,20}[ :'])
      | \n(?=[ \t]{0,20}\|) | (?<=\|)\n                          # a row of a table
      | </?\w{1,30}>""",
    re.X,
)
_CODE_BLOCK = re.compile(r"^[ \t]*(`{3,}|~{3,})[^`\n]*\n.*?^[ \t]*\1", re.M | re.S)
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z\d])|(?<=[A-Z])(?=[A-Z][a-z])")
_ARTICLE = re.compile(r"(?<![Aa]gent )\ba(?= )|^A(?= [a-z]+[^s] )")
_WORD = re.compile(r"[^\W_]+")
_CONSENT = re.compile(
    r"\bsign\w*[ -](?:\w+ )?off|\bsignoff|green[ -]?li\w+|go-ahead|thumbs[ -]up|all[ -]clear", re.I
)
_ENDING = re.compile(
    r"(?<=...)(?:(?<=[^s])s|at(?:e[sd]?|ing|ions?)|ing|ed|ions?|ments?|als?|es?|ie[sd]|y)$"
)

_SYNONYMS = {
    "send": "sent give gave given deliver hand provide share supply pass submit forward receive "
    "arrive post tell told return get got hear heard show shown land notify inform",
    "approve": "ok okay okayed authorise authorize consent permission bless clearance cleared",
    "write": "wrote written",
    "build": "built",
    "make": "made",
    "choose": "chose chosen choice",
    "decide": "decision",
    "analyse": "analyze analysis",
    "speak": "spoke spoken",
    "draw": "drew drawn",
    "pay": "paid",
    "freeze": "froze frozen",
    "finalise": "finalize final",
    "specify": "spec specification",
    "verify": "verification",
    "summary": "summarise summarize",
    "review": "feedback comment critique",
}
_FILLER_WORDS = """the an this that these those it its them they their he she his her him
    you your yours we our us i me my s t ve ll re d m
    of to for from by on in at with as into up out over back off
    and or but so then than if when once after before until till unless without is are was were be
    been being has have had having do does did done don not no never can cannot could may might must
    will won would shall should any all each every both either some anything nothing something only
    which what who how where there here first yet also just own please agent wait await ready finish
    complete available work start begin commence go ahead proceed explicit explicitly full fully
    hold block pause stay sit tight stand"""


def without_code(prompt: str) -> str:
    """Leave out Markdown's code blocks, which order nobody, unless the whole prompt is one."""
    prose = _CODE_BLOCK.sub("\n", prompt)
    return prose if prose.strip() else prompt


def sentences(text: str) -> list[str]:
    """Return the sentences and list items of `text`, each on one line."""
    found: list[str] = []
    for part in _BREAK.split("\n".join(text.removeprefix("\ufeff").splitlines())):
        if line := " ".join(part.split()):
            found += textwrap.wrap(line, _LONGEST) if line[_LONGEST:] else [line]
    return found


def words(text: str) -> list[str]:
    """Return the words of prose or of a name, in lower case: `QALead_2` gives qa, lead, 2."""
    return _WORD.findall(_CAMEL_HUMP.sub(" ", _ARTICLE.sub("", text)).lower())


@lru_cache(maxsize=4096)
def _root(word: str) -> str:
    for _ in range(2):
        word = _ENDING.sub("", word)
    return word[:-1] if word[-1] == word[-2:-1] else word


_FILLER = {_root(word) for word in _FILLER_WORDS.split()}
_SAME = {_root(word): _root(key) for key, same in _SYNONYMS.items() for word in same.split()}


def stems(text: str) -> frozenset[str]:
    """Return what `text` is about: "has signed off" and "approval" give the same stem."""
    roots = map(_root, words(_CONSENT.sub("approve", text)))
    return frozenset(_SAME.get(root, root) for root in roots if root not in _FILLER)


SEND, APPROVE = _root("send"), _root("approve")


def likeness(one: frozenset[str], other: frozenset[str]) -> int:
    """Score the stems in common. Nearly everything is sent, so sending counts for half."""
    common = one & other
    return 2 * len(common) - (SEND in common)


def pattern(source: str) -> re.Pattern[str]:
    """Compile a phrase pattern. Case is ignored, and so is a line break with its indent."""
    return re.compile(re.sub(r"\n\s*", "", source), re.I)


_NEGATIVE = pattern(NOT)


def is_negative(text: str) -> bool:
    return _NEGATIVE.search(text) is not None
