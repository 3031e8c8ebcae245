"""The ways in which an English clause says "this waits for that".

Each form names `until`, the event that is awaited, and may name `held`, the work that cannot be
done without it, and `verb`, the word that a "not" would cancel. The first form that fits wins.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from deadlockguard._static.prompts.words import NOT, is_negative, pattern, sentences, words

_REFUSE = rf"""(?:{NOT}|\b(?:refus|declin|refrain|avoid|forbid|prohibit|unable|impossible|premature
    |pointless|withh[eo]ld|off[ -]limits))"""
_PAUSE = r"""\b(?:wait(?:s|ing)?|h[eo]ld(?:s|ing)?|pause[sd]?|stand(?:s|ing)? ?by|block(?:s|ed)?
    |sit|stays?|remains?|idle|defer\w*|postpone\w*|delay\w*|suspend\w*|halt\w*|stop|sleep|park\w*
    |fr[eo]eze|frozen|put (?:\w+ )?off|hang (?:on|back|tight|fire)|stuck|stall\w*|locked|embargo\w*
    |leave|keep(?! \w+ing\b)|poll\w*|keep (?:check|ask)ing|shelve\w*|gated|dormant)\b"""
_UNTIL = r"\b(?:until|till|til)\b"
_BEFORE = r"\b(?:before|prior to|ahead of|in advance of)\b"
_AFTER = r"(?<!/)\b(?:after|once|when|as soon as|upon|following(?= the| \w+'s))\b"
_OBTAIN = r"""\b(?:get|obtain|secure|receive|have(?! to)|hear|ask|request|seek|collect(?=.* from )
    |check with|consult|confirm with|make sure|ensure|(?:verify|check|confirm) that|let)\b"""
_NEED = r"\b(?:needs?|requires?)\b(?!,| of| to (?!have|get|receive|hear|see|know|obtain))"
_MUST = r"""\b(?:must|ha(?:s|ve) to|needs? to|should|(?:is|are) (?:required|needed|mandatory
    |necessary))\b"""
_REST = rf"""(?P<until>.+?)(?:(?:{_BEFORE}|\bin order to\b|,(?= (?!and|or)\w+ (?:it|them|the)\b))
    (?P<held>.*)|$)"""
_STOPPED = rf"(?P<held>.*(?:{_REFUSE}|(?P<verb>{_PAUSE})).*)"

# Each form is listed under the words that it cannot do without, so most clauses try none.
_ORDERS = [
    (
        "before earlier sooner until",
        rf"""^(?P<held>.*?){_AFTER}(?P<until>.+?),? (?:and |but )?(?:not|never|no)(?: a \w+)?
        \s(?:before|earlier|sooner|until)(?: then| that)?\W*$""",
    ),
    ("until till", rf"^\W*{_UNTIL}(?P<until>[^,]+),{_STOPPED}"),
    (
        "without unless absent long while",
        rf"""^\W*(?:without|unless|absent|(?:as long as|while)(?=[^,]*{NOT}))
        (?P<until>[^,]+),{_STOPPED}""",
    ),
    (
        "wait waiting nothing",
        rf"""^\W*if (?=[^,]*(?:{NOT}|missing))(?P<until>[^,]+),(?: just| you must)?
        \s(?:wait(?: for (?:it|them))?\W*$|do nothing|keep waiting)""",
    ),
    (
        "before prior",
        rf"^\W*{_BEFORE}(?P<held>[^,]+),[^,]*?(?P<verb>\bwait (?:for|until)|\bawait)(?P<until>.+)",
    ),
    (
        "wait waits waiting await awaits awaiting stand hold pause listen block blocks blocked",
        rf"""(?P<verb>\b(?:wait(?:s|ing)?\b(?:(?!until)[^,]){{0,40}}?\b(?:for|on|to (?:hear|receive
        |get|be|see))|await(?:s|ing)?|(?:stand by|hold(?: out| on| off)?|pause|listen) for
        |block(?:s|ed)? (?:on|by)))\b(?!.*{_UNTIL}){_REST}""",
    ),
    (
        "until till til pending",
        rf"^(?P<held>.*?(?P<verb>{_PAUSE}).*?)(?:{_UNTIL}|\bpending\b)(?P<until>.+)",
    ),
    (
        "until till til before prior ahead advance without unless except",
        rf"""^(?P<held>.*{_REFUSE}.*?)(?:{_UNTIL}|{_BEFORE}|\b(?:without|unless|except)\b)
        (?P<until> .+)""",
    ),
    (
        "while long if",
        rf"""^(?P<held>.*{_REFUSE}.*?)\b(?:while|as long as|if)(?P<until> .+?)
        (?:{NOT}|\b(?:empty|missing|pending|outstanding|unfinished)\b)""",
    ),
    (
        "only",
        rf"""^\W*only (?:{_AFTER}|if|with)(?P<until>.+?)
        (?:,|\b(?:may|can|should|do|does|will|are) (?=you|I|we|the))(?P<held>.+)""",
    ),
    (
        "only earlier sooner strictly provided condition",
        rf"""^(?P<held>.*?)\b(?:only (?:{_AFTER}|if|on|with|against|in response to)
        |no (?:earlier|sooner) than|strictly after|provided that|on condition that)(?P<until>.+)""",
    ),
    (
        "only",
        rf"""^(?P<held>(?:\W*|.*\b(?:you|I|we|and|may|can|should|will|must|be|is|are|to) )only\b.+?)
        (?:{_AFTER}|\bif\b)(?P<until>.+)""",
    ),
    (
        "contingent conditional conditioned gated",
        r"""^(?P<held>.*?)(?P<verb>\b(?:contingent|condition(?:al|ed)|gated) (?:\w+ly )?(?:up)?on)\b
        (?P<until>.+)""",
    ),
    # Most things that "depend on" others are only described. It is a wait where starting does.
    (
        "depend depends dependent hinges",
        r"""^(?P<held>.*\b(?:start|begin|proceed)\w*.*?)
        (?P<verb>\b(?:depends?|dependent|hinges) (?:\w+ly )?(?:up)?on)\b(?P<until>.+)""",
    ),
    (
        "require requires",
        r"^(?P<held>.+?)(?P<verb>\brequires?) (?=that\b|.*\b(?:first|prior)\b)(?P<until>.+)",
    ),
    ("comes happens", r"^(?P<held>.+?)(?P<verb>\b(?:comes|happens) after)\b(?P<until>.+)"),
    (
        "before prior need needs require",
        rf"""^\W*(?:{_BEFORE}|(?:in order )?to )(?P<held>[^,]+),[^,]*?
        (?P<verb>{_OBTAIN}|{_NEED})(?P<until>.+)""",
    ),
    ("before prior", rf"^\W*{_BEFORE}(?P<held>[^,]+),(?P<until>.+?(?P<verb>{_MUST}).*)"),
    (
        "before prior first need needs require requires",
        rf"""(?P<verb>{_OBTAIN}|{_NEED})(?P<until>.+?)
        (?:{_BEFORE}|\bfirst(?:\W*$|,)|\bto (?=start|begin|proceed))(?P<held>.*)""",
    ),
    ("first", rf"^\W*first,? (?:you )?(?P<verb>get|obtain|secure|{_NEED})(?P<until>.+)"),
    (
        "before prior first precede",
        rf"""^(?P<until>.+?(?P<verb>{_MUST}|\b(?:comes?|goes)\b).*?)
        (?:{_BEFORE}|\bfirst\b|\bprecede\b)(?P<held>.*)""",
    ),
    (
        "prerequisite prerequisites precondition",
        r"""^(?P<until>.+?)\b(?:is|are) (?:an? |the |your )?(?:(?!not? )\w+ )?
        (?:prerequisite|precondition)s?\b(?P<held>.*)""",
    ),
    (
        "prerequisite prerequisites precondition",
        r"(?P<verb>\b(?:prerequisite|precondition))s?(?P<held>[^:]*?)(?::| is\b)(?P<until>.+)",
    ),
]
# "When the draft arrives, review it" says what comes next, and holds up nothing else.
_NEXT_STEPS = [
    ("after once when soon upon", rf"^\W*(?:then |and )?{_AFTER}(?P<until>[^,]+),(?P<held>.+)"),
    ("after once when soon upon", rf"^(?P<held>.+?){_AFTER}(?P<until> .+)"),
    (
        "need needs require requires",
        rf"(?P<verb>{_NEED})(?P<until>.+?)\b(?:in order )?to\b(?P<held>.+)",
    ),
]
_FORMS = [
    (frozenset(cues.split()), pattern(form), forms is _ORDERS)
    for forms in (_ORDERS, _NEXT_STEPS)
    for cues, form in forms
]

# This is in lower case and without IGNORECASE, which would make the search several times slower.
_CUE = re.compile(
    r"\W(?:a?wait|until|till|once|after|before|prior to|without|unless|pending|depend|contingent"
    r"|conditional|blocked|gated|prerequisite|precondition|first[.,]|only (?:when|if|on|with|upon)"
    r"|(?:start|begin)s? (?:when|as soon)|(?:stand by|hold out|pause) for)"
)
_ANY_CUE = re.compile(
    rf"{_CUE.pattern}|\W(?:only|when|as soon as|upon|while|need|require|first"
    r"|ahead of|except|hinges)"
)
_CUE_REACH = 250  # characters

_MARKS = str.maketrans("’‘“”", "''\"\"", "*`")
_SPEECH = re.compile(r"""(?<=[\w:,] )(["'])(?:(?!\1)\S+ ){2}.+?(?:\1(?!\w)|$)""")
_JOINT = pattern(
    r"""\s(?:but(?! not (?:until|before) ?(?:then|that)?\W*$)|so(?! that)|because|however)\b,?
    |(?<!site)(?<!sites)(?<!tion)(?<!\bon)(?<!for)(?<!timeout):\s|\s[-–—]+\s|—
    |(?:,|\sand)\s(?=(?:only )?then\b|otherwise\b|after (?:that|which)\b|(?:if|once|when)\b.*,
    |(?:you )?(?:a?wait\b|(?:do not|don't|never|must not|hold|block|pause|stop|stand)\b
    .*\b(?:until|before|without|unless) \w))"""
)
_PREAMBLE = pattern(r"^\W*(?:ideally|preferably|first|(?:if|before|until|unless|without) [^,]+)$")

# These precede a verb that is denied, or that is somebody else's.
_DENIED = pattern(
    rf"""(?:{NOT}|\b(?:without|rather than|instead of|avoid|stop|skip|used to|had to|how long
    |wrong|mistake|unnecessary|needless))
    (?:, ever)?(?: (?!forget|fail|skip)[\w']+){{0,5}} $"""
)
_ANOTHERS_WAIT = pattern(
    r"""\b(?:(?:tell|ask|remind|instruct|advise|teach)s? (?!you|me)[^,]+ to|eagerly
    |(?:they|he|she|who)(?: \w+){0,3}|(?:make|keep|leave) \w+(?: \w+)?|while(?: you(?: are|'re)?)?
    |(?:in which|where|about|whose|for example,?|e\.g\.,?|imagine|suppose) [\w ]+) $"""
)
# In "do not freeze the API until..." and "never lift the hold until...", these are the work.
_OTHER_SENSE = pattern(r"\b(?:(?:the|an?|any) \w+|fr[eo]eze|leave|park|poll|locked)$")
_NO_NEED = pattern(
    rf"""{NOT} (?!forget to wait)(?:\w+ ){{0,2}}(?:wait|need|have to|required?|needed|afraid
    |hesitate|harm|stops|forget)\b|^\W*(?:he|she|they (?:start|begin|proceed))\b"""
)
_REMARK = pattern(
    r"""^\W*waiting\b(?!.*\b(?:is|be) (?:required|mandatory|essential|necessary))
    |\b\w+[^s\W]s(?<!always)(?: often| may| \w+ly)? a?wait\b|(?<!you)(?<!we) are waiting"""
)
# "When invoked by the planner" says when the agent runs at all, and not what it waits for.
_OCCASION = pattern(
    r"""^\W*(?:you(?: are|'re| get) |being )?(?:invoked|called|activated|triggered|spawned|launched
    |used|needed)\b"""
)


@dataclass(frozen=True)
class Phrase:
    """A wait as one clause words it."""

    until: str
    held: str
    subject: str  # These words may say who waits.
    firm: bool  # It is an order to wait, and does not merely say what comes next.


def may_have_ring(prompts: Collection[str]) -> bool:
    """Look quickly for two waits, one of them plainly worded, to spare most teams a full read."""
    return (
        any(_has_wait(prompt, _CUE) for prompt in prompts)
        and sum(_has_wait(prompt, _ANY_CUE) for prompt in prompts) > 1
    )


def _has_wait(prompt: str, cues: re.Pattern[str]) -> bool:
    lower, end = " " + prompt.lower(), 0
    while cue := cues.search(lower, end):
        start = max(end, cue.start() - _CUE_REACH)
        start = max(start, lower.rfind(". ", start, cue.start() + 1))
        end = lower.find(". ", cue.end() - 1, cue.end() + _CUE_REACH) + 1 or cue.end() + _CUE_REACH
        around = lower[start:end].lstrip(". ")
        if any(read_wait(clause) for line in sentences(around) for clause in clauses(line)):
            return True
    return False


def clauses(sentence: str) -> list[str]:
    """Return the clauses of `sentence`, without emphasis or quoted speech, which orders nobody."""
    first, *rest = _JOINT.split(_SPEECH.sub("", sentence.translate(_MARKS)))
    if rest and _PREAMBLE.search(first):
        first += ", " + rest.pop(0)
    return [first, *rest]


def read_wait(clause: str) -> Phrase | None:
    """Return the wait in `clause`, unless it has none, denies it or only tells of it."""
    present = words(clause)
    for cues, form, firm in _FORMS:
        if cues.isdisjoint(present) or not (match := form.search(clause)):
            continue
        parts = match.groupdict("")
        held, verb = parts.get("held", ""), parts.get("verb", "")
        opening = clause[: match.start("verb")] if verb else ""
        if _DENIED.search(opening) and _OTHER_SENSE.search(opening + verb):
            continue
        if _DENIED.search(opening) or _ANOTHERS_WAIT.search(opening) or _REMARK.search(clause):
            return None
        if _NO_NEED.search(held) or (not firm and is_negative(held)):
            return None
        if not firm and _OCCASION.search(parts["until"]):
            return None
        # In "the editor must approve first", the opening is not the one who waits.
        subject = opening if verb and match.start("until") >= len(opening) else held
        return Phrase(parts["until"], held, subject, firm)
    return None
