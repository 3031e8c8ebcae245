"""The ways in which an English clause says "this waits for that".

Each form names `until`, the event that is awaited, and may name `held`, the work that cannot be
done without it, and `verb`, the word that a "not" would cancel. The first form that fits wins.
"""

import re
from dataclasses import dataclass

from deadlockguard.static.prompts.words import NOT, pattern, words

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
_REST = rf"(?P<until>.+?)(?:(?:{_BEFORE}|\bin order to\b)(?P<held>.*)|$)"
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
        rf"""^(?P<held>.*?)\b(?:only (?:{_AFTER}|if|on|with|against|in response to)|no (?:earlier|sooner)
        \sthan|strictly after|provided that|on condition that)(?P<until>.+)""",
    ),
    ("only", rf"""^(?P<held>(?:\W*|.*\b(?:you|I|we|and|may|can|should|will|must|be|is|are|to) )only\b.+?)
        (?:{_AFTER}|\bif\b)(?P<until>.+)"""),
    (
        "depend depends dependent contingent conditional conditioned gated hinges",
        r"""^(?P<held>.*?)(?P<verb>\b(?:depends?|dependent|contingent|condition(?:al|ed)|gated
        |hinges) (?:\w+ly )?(?:up)?on)\b(?P<until>.+)""",
    ),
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
_SEQUELS = [
    ("after once when soon upon", rf"^\W*(?:then |and )?{_AFTER}(?P<until>[^,]+),(?P<held>.+)"),
    ("after once when soon upon", rf"^(?P<held>.+?){_AFTER}(?P<until> .+)"),
    (
        "need needs require requires",
        rf"(?P<verb>{_NEED})(?P<until>.+?)\b(?:in order )?to\b(?P<held>.+)",
    ),
]
_FORMS = [
    (frozenset(cues.split()), pattern(form), forms is _ORDERS)
    for forms in (_ORDERS, _SEQUELS)
    for cues, form in forms
]

_MARKS = str.maketrans("’‘“”", "''\"\"", "*`\ufeff")
_SPEECH = re.compile(r"""(?<=[\w:,] )(["'])(?:(?!\1)\S+ ){2}.+?(?:\1(?!\w)|$)""")
_JOINT = pattern(
    r"""\s(?:but(?! not (?:until|before) ?(?:then|that)?\W*$)|so(?! that)|because|however)\b,?
    |(?<!site)(?<!sites)(?<!tion)(?<!\bon)(?<!for)(?<!timeout):\s|\s[-–—]+\s|—
    |(?:,|\sand)\s(?=(?:only )?then\b|otherwise\b|after (?:that|which)\b|(?:if|once|when)\b.*,
    |(?:you )?(?:a?wait\b|(?:do not|don't|never|must not|hold|block|pause|stop|stand)\b
    .*\b(?:until|before|without|unless) \w))"""
)
_DENIED = pattern(
    rf"""(?:{NOT}|\b(?:without|rather than|instead of|avoid|stop|skip|used to))
    (?:, ever)?(?: (?!forget|fail|skip)[\w']+){{0,5}} $"""
)
_HEARSAY = pattern(
    r"""\b(?:(?:tell|ask|remind|instruct|advise|teach)s? (?!you|me)[^,]+ to
    |(?:they|he|she|who)(?: \w+)?|eagerly|(?:in which|where|about|whose) [\w ]+|(?:make|keep|leave) \w+(?: \w+)?
    |while(?: you(?: are|'re)?)?) $"""
)
_NO_NEED = pattern(
    rf"""{NOT} (?:\w+ ){{0,2}}(?:wait|need|have to|required?|needed|afraid|hesitate|harm|stops|forget)\b
    |^\W*(?:he|she|they (?:start|begin|proceed))\b"""
)
_REMARK = pattern(
    r"""^\W*waiting\b(?!.*\b(?:is|be) (?:required|mandatory|essential|necessary))
    |\b\w+[^s\W]s(?<!always)(?: often| may| \w+ly)? a?wait\b|(?<!you)(?<!we) are waiting"""
)


@dataclass(frozen=True)
class Phrase:
    """A wait as one clause words it."""

    until: str
    held: str
    subject: str  # what the clause says before its verb
    firm: bool  # an order to wait, not a sequel


_CUE = re.compile(
    r"""\W(?:a?wait|until|till|once|after|before|prior to|without|unless|pending|depend|contingent
    |conditional|blocked|gated|prerequisite|precondition|first[.,]|only\ (?:when|if|on|with|upon)
    |(?:start|begin)s?\ (?:when|as\ soon)|(?:stand\ by|hold\ out|pause)\ for)""".replace("r to", r"r\ to"),
    re.X,
)


def may_wait(prompt: str) -> bool:
    """A quick look at the sentences with a word of waiting, which spares most prompts the rest."""
    lower, end = " " + prompt.lower(), 0
    while cue := _CUE.search(lower, end):
        start = max(end, cue.start() - 250)
        start = max(start, lower.rfind(". ", start, cue.start() + 1))
        end = lower.find(". ", cue.end() - 1, cue.end() + 250) + 1 or cue.end() + 250
        if any(map(read_wait, clauses(" ".join(lower[start:end].split())))):
            return True
    return False


def clauses(sentence: str) -> list[str]:
    """Return the clauses of `sentence`, without emphasis or quoted speech, which orders nobody."""
    return _JOINT.split(_SPEECH.sub("", sentence.translate(_MARKS)))


def read_wait(clause: str) -> Phrase | None:
    """Return the wait in `clause`, unless it has none, denies it or only tells of it."""
    present = words(clause)
    for cues, form, firm in _FORMS:
        if not cues.isdisjoint(present) and (match := form.search(clause)):
            parts = match.groupdict("")
            held = parts.get("held", "")
            subject = clause[: match.start("verb")] if parts.get("verb") else held
            if parts.get("verb") and (_DENIED.search(subject) or _HEARSAY.search(subject)):
                return None
            if match.start("until") < len(subject):  # "the editor must approve first"
                subject = held
            if _REMARK.search(clause) or _NO_NEED.search(held) or (not firm and re.search(NOT, held)):
                return None
            return Phrase(parts["until"], held, subject, firm)
    return None
