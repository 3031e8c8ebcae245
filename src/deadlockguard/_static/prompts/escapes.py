"""Tells a wait with a real way out from one that only seems to have it.

A way out has a trigger (time passes, or nothing comes) and then something other than more waiting.
"""

from collections.abc import Callable, Iterator, Sequence

from deadlockguard._static.prompts.words import NOT, is_negative, pattern

_COUNT = r"""(?:\d[\d.]*|\{\w+\}|an?|one|two|three|four|five|six|seven|eight|nine|ten|twelve
    |\w+teen|\w+ty|few|several|half an|couple of)"""
_SPAN = rf"""(?<!\w)(?:{_COUNT}[ -]?(?:\w+ )?(?:ms|s|secs?|seconds?|m|mins?|minutes?|h|hours?|days?
    |weeks?|turns?|rounds?|times|tries|attempts?|retries|reminders?|requests|messages|checks|polls)
    |twice|noon|midday|midnight|\d\d?(?::\d\d| ?[ap]\.?m)|end of (?:the )?\w+|(?!to|yester)\w+day
    |deadline|time-?out|time limit|cut-?off)\b"""
_LIMIT = pattern(
    rf"""\b(?:up to|at most|(?:no|not|never)(?: \w+){{0,3}} (?:more|longer|later) than
    |max(?:imum)?(?: of)?|(?:capped|limited) (?:at|to)|(?:time-?out|limit|deadline)(?: of| is|:)?
    |time out after|or(?: for| until| after)?(?: the)?|wait(?: for| until)?(?: only)?
    |give (?:it|them|the \w+)|(?:ask|check|try|retry|poll|allow)(?: (?!every)\w+){{0,2}})\s{_SPAN}
    |{_SPAN},? (?:at (?:the )?(?:most|latest)|max)|whichever (?:comes|is|happens)"""
)
_SILENCE = rf"""(?:{NOT}(?: \w+){{0,3}}? (?:arriv|come|came|repl|respon|answer|hear|receiv|get|got
    |sen[dt]|deliver|ready|availab|there|forthcoming|show|appear|land|turn|word|news|happen|back
    |in time)|{NOT}\W*(?:$|(?=,))|\b(?:silen|quiet|late\b|slow|delayed|overdue|unavailab|unreachab
    |unrespons|offline|absent|missing|busy|away|too long|times? out|runs? out|is up|limit is|expire
    |spent|exhausted|used up|elapse|still waiting|fails? to|each other|deadlock|stuck))"""
_TRIGGER = pattern(
    rf"""\b(?:if|should|when|once|unless|in case)\b[^,]*?(?:{_SILENCE}|{_SPAN})[^,]*?
    (?:,|$|(?= (?:go|proceed|use|continue|carry|assume)\b))
    |\b(?:otherwise|or else|(?:failing|lacking|past|beyond) (?:that|which)|on (?:a )?time-?out
    |after (?:that long|{_SPAN})|in (?:its|their|the) absence)\b
    |^\W*(?:(?:still )?no (?:answer|reply|response|word)\b[^,]*|(?:at|by) {_SPAN})
    |\b(?=fall(?:ing)? ?back|meanwhile|in the meantime|(?<!not )until then)"""
)
# "If the customer does not reply" bounds some other wait, unless the customer is awaited.
_OWN_SUBJECT = pattern(
    r"""^(?:if|should|when|once) (?:the|an?) (?!(?:\w+ )?(?:deadline|time|wait|clock|limit|cut|reply
    |answer|response|two|other|minute|hour|day|week|turn|round|request|remind))"""
)
_STILL_WAITING = pattern(
    rf"""(?<!not )(?<!n't )(?<!stop )(?<!without )(?<!of )(?<!than )(?<!the )(?<!to )
    \b(?:a?wait(?:ing)?\b(?! no)|until(?! then))|\b(?:hold(?:ing)?|stay|remain|stand by|sit tight
    |be patient|continue to wait|have to wait|start over|as long as|however long|indefinitely
    |do nothing|(?:restart|reset) (?:the|your) (?:timer|clock|count)
    |only (?:if|when|after|once|with)|provided|must (?:\w+ ){{1,3}}first)\b
    |{NOT} (?:\w+ ){{0,2}}(?:proceed|continue|start|begin|go|move|guess|assume|act|without)\b"""
)
_NEW_WAIT = pattern(r"^\W*(?:then )?(?:wait for|await) (?!another|it\b|them|\d)")
_NUDGE = pattern(
    r"""\b(?:remind\w*|ping|nudge|chase|again|re-?send|re-?try|repeat|follow[ -]up|log|note|another
    |check|warn\w*|apologi[sz]e|poll\w*)\b"""
)
_APPEAL = pattern(r"\b(?:escalate|ask|tell|notify|alert|contact|message|page|raise|report|flag)\b")
_ARBITER = pattern(r"\b(?:escalate|human|user|operator|manager|supervisor|lead|coordinator)\b")
_WAIVER = pattern(
    r"""\b(?:(?:go ahead|proceed|continue|carry on|start|move on)(?: \w+)? (?:without|anyway
    |regardless)|feel free to (?:start|begin|go|proceed|use)|ideally|preferably
    |if (?:possible|you can)|(?:is|are) optional|not (?:a )?(?:block|prerequisite|required|essential
    |mandatory)|no longer (?:appl|hold|true|the case)|ignore (?:that|this)
    |(?:rule|requirement|policy) (?:is|has been|was) (?:gone|dropped|lifted|removed|obsolete))"""
)
_EVERY_WAIT = pattern(
    r"\b(?:(?:no|any|every|each|all|your) waits?|never wait (?:more|longer))\b(?!.* for )"
)
_EXCUSED = pattern(
    rf"(?:without waiting|{NOT} wait(?=.*\b(?:more|longer) than)) (?:for|on) (?P<whom>.+)"
)
_ACTS = pattern(r",|\b(?:and|then)\b")

PhraseTest = Callable[[str], bool]


def has_way_out(texts: Sequence[str], is_awaited: PhraseTest) -> bool:
    """Whether the wait in the first of these clauses ends even if nobody answers.

    `is_awaited` tells if a phrase is about what is waited for: appealing to that is no way out.
    """
    wait, *following = texts[:3]
    goes_on = [text for text in following if _STILL_WAITING.search(_NEW_WAIT.sub("", text))]
    return (
        any(_falls_back(texts[at : at + 2], is_awaited) for at in range(len(texts)))
        or (bool(_WAIVER.search(wait)) and not is_negative(wait))
        or any(_WAIVER.search(text) for text in following if text not in goes_on)
        or (any(map(_LIMIT.search, texts[:3])) and all(map(_LIMIT.search, goes_on)))
    )


def standing_ways_out(texts: Sequence[str]) -> Iterator[str]:
    """Yield the phrases that say whom the agent need not wait for, wherever the wait is."""
    for at, text in enumerate(texts):
        if match := _EXCUSED.search(text):
            yield match["whom"]
        elif _EVERY_WAIT.search(text) and has_way_out(texts[at : at + 3], lambda _: False):
            yield "anyone"
        elif (match := _TRIGGER.search(text)) and _falls_back(texts[at : at + 2], lambda _: True):
            yield match[0]


def _falls_back(texts: Sequence[str], is_awaited: PhraseTest) -> bool:
    """Whether the first of `texts` has a trigger, and what it sets off ends the wait."""
    trigger = _TRIGGER.search(texts[0])
    if not trigger or (_OWN_SUBJECT.search(trigger[0]) and not is_awaited(trigger[0])):
        return False
    before, after = texts[0][: trigger.start()], texts[0][trigger.end() :]
    act = next((text for text in (after, before, *texts[1:]) if len(text.strip(" .,;?!")) > 3), "")
    return not _STILL_WAITING.search(act) and any(
        _ends_wait(part, is_awaited) for part in _ACTS.split(act) if part.strip(" .;")
    )


def _ends_wait(act: str, is_awaited: PhraseTest) -> bool:
    if _APPEAL.search(act):
        return bool(_ARBITER.search(act)) and not is_awaited(act)
    return not _NUDGE.search(act)
