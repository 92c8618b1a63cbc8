"""Finds the one final answer in a text. It works nothing out, and never sees the right answer.

A marked answer comes first: a box, `<answer>` tags, `####`, an `Answer:` line or "the answer is". Without one, the
answer is the value that the closing sentence states. Rivals are returned together, as in "71 or 72".

Only the searches for marks run over the whole text. All else looks at a window of bounded size.
"""

import re
import unicodedata
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from rljob.rewards.text import NoAnswer

LONGEST_ANSWER = 1000  # characters
_WINDOW = 2 * LONGEST_ANSWER
_MOST_BOXES = 32
_PLAIN_NUMBER = re.compile(r"-?\d{1,99}(?:\.\d{1,99})?")
_QUANTITY = re.compile(r"\S+ \([^\d()]+\)")
_MOST_WORDS = 4


def _any_of(words: str) -> str:
    """A pattern for any of the words, as a whole word and in any case."""
    return rf"(?<![^\W\d])(?i:{'|'.join(words.split())})(?![^\W\d])"


# Marks. A `line` mark heads an answer, and the others are part of a sentence.
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s{0,3}\{| (?P<bare>[^\s${}]{1,40}))")
_MARK = re.compile(
    r"(?P<tag><answer>)"
    # Before the last line, #### may open a Markdown heading.
    r"|(?P<line>####(?=[ \t]{0,9}(?:\$?-?[\d,.]{0,40}\d[ \t]{0,9}\n|[^\n#]{1,200}+\s*+\Z))"
    r"|(?:\b(?:answer|ответ|antwort|réponse|respuesta|resposta|risposta)|答案)[*\" ]{0,3}:"
    r"|\bfinal answer\**(?=\n))"
    r"|\banswer(?: to (?:the|this|your) \w{1,20})? (?:is|would be|will be|should be|must be)\b:?"
    r"|答案[是为為]:?|故选:?",
    re.IGNORECASE,
)
_REMARK = re.compile(r"(?:in)?correct|right\b|wrong|reasonable|consistent|valid")  # as in "the answer is correct"

# Hedges and denials, in the text just before or after an answer.
_OR = rf"(?:{_any_of('or или oder ou')}|\bif not\b|或者?|还是)"
_GUESS = _any_of(r"maybe perhaps possibly alternatively either (?:could|might|may)(?:\salso)?\sbe")
_NOT = rf"(?:{_any_of('not cannot never neither nor не nicht')}|n't)"
_DENIED_BEFORE = re.compile(
    rf"(?:{_NOT}(?: (?:be|equal|equal to|exactly|say|compute|calculate|find|get|\w+ (?:it is|it's)))?"
    rf"|{_GUESS}(?: it is| it's)?|{_OR}|(?:whether|not sure|unsure|n't know)[\w ']*"
    rf"|{_any_of('than except unless twice negative')}|anything but|different from"
    r"|(?:\A|\bis )(?:at least|at most|up to|over|under|above|below)"
    r"|\b(?:root|half|square|cube) of|不是|不等于|\\neq?|[<>])[\s*$(\\]*\Z"
)
_DENIED_BOX = re.compile(rf"(?:{_NOT}(?: be)?|不是|\\neq?|(?i:maybe|perhaps))[\s*$(\\]*\Z")
_DENIED_MARK = re.compile(rf"(?:{_NOT}|{_GUESS}|{_any_of('if whether wrong incorrect suppose')})[\w ]{{0,20}}\Z")
_DENIED_AFTER = re.compile(
    r"[\s*$)\\\]]{0,9}(?:\?|or (?:so|more|less|[a-z]+(?:teen|ty|ven|ve))\b"
    r"|is (?:wrong|incorrect)|is(?: not|n't) (?:the (?:\w+ )?answer|correct|right|it))"
)
_RIVAL_AFTER = re.compile(
    rf"[\s*$)\\\].,(]{{0,9}}(?:(?P<own_unit>(?!but)[a-z]{{3,}}),? )?(?:{_OR}|(?:but )?(?:it )?{_GUESS})"
    rf"(?:{_GUESS}|it is|it's|[\s*$(\\,]){{0,9}}(?P<rival>-?\d+(?:[./]\d+)?)(?: (?P<unit>[a-z]{{3,}}))?"
)
_RIVAL_BEFORE = re.compile(rf"(?<![\w}}^/=+*.-])(?<![=+*/-] )(-?\d+(?:\.\d+)?)[\s$]*{_OR}(?:{_GUESS}|[\s$(\\])*\Z")
_RETRACTION = re.compile(
    r"\b(?:that|this|it|which)(?:'s| is| was| looks| seems) (?:wrong|incorrect|not (?:right|correct))"
    r"|\b(?:my|made an?) (?:mistake|error)|\b(?:redo|try again|just kidding)\b|\b(?:wait|actually|no),\D{0,40}\d",
    re.IGNORECASE,
)
_BETWEEN_LISTED = re.compile(r"(?:[и和]|\\[a-z]+|\b[a-z](?:_\w)?\s*=|[\W_])*+|[^.!?,\n]{0,16},?\s?\band\b[^.!?]{0,16}")

# Where maths starts and ends among words.
_TEXT = r"\\(?:text[a-z]*|math[a-z]+|mbox|begin|end|operatorname) ?\{[^{}]*\}"
_DELIMITED = (
    r"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)"
    # A dollar sign is a currency's if words or a digit follow where it would close.
    rf"|(?<![\\\d])\$(?:{_TEXT}|\\[a-zA-Z]+|\\.|(?! [a-z]{{3,}} | (?:is|to|of|or|in) )[^$\\])++\$(?!\d)"
)
_PROSE = re.compile(
    rf"(?<![\w\\{{])(?!{_any_of('sin cos tan cot sec csc log exp sqrt and')})[A-Za-z]{{3,}}(?![\w^}}])"
    rf"|{_any_of('is it so to of in as we be')}|[^\W\d_A-Za-z\u0370-\u03ff]+"  # any script but Greek
)
_OPERATOR = _any_of(
    r"plus minus times(?=\s[\d$]) divided\sby multiplied\sby to\sthe\spower(?:\sof)? squared cubed factorial sqrt pi"
)
_VARIABLE = r"(?<![^\W\d])(?<!')(?![aAI] [a-z]{2}|I'|[a-zA-Z]-[a-z]{2})[a-zA-Z](?![^\W\d])|(?<=[{}^])[a-zA-Z]+"
_SIGN = r"[-+*/^=<>(){}\[\]|_%°$€£¥₹\N{MULTIPLICATION SIGN}÷·√π∞±≈≤≥≠]|!(?=.)"
_TERM = rf"{_DELIMITED}|{_TEXT}|\\[a-zA-Z]+|\\[^a-zA-Z]|{_OPERATOR}|\d+(?:[.,:]\d+)*[a-zA-Z]*|\.\d+|{_VARIABLE}|{_SIGN}"
_RUN = re.compile(rf"(?:{_TERM})(?:(?: *(?:,|{_OR}|\band\b|\bto\b)){{0,2}} *(?:{_TERM}))*+")
_BOLD = re.compile(r"\*\*(?![\d(])|(?<![\d)])\*\*")  # but not 2**3
_LETTER = r"(?:(?<![A-Za-z\\'])(?![AI] (?!is |or |and |because |since )[a-z]|I')[A-J](?![A-Za-z'])|\([a-j]\))"
_LETTERS = re.compile(rf"\(?{_LETTER}\)?(?:(?: *(?:[,/]|{_OR}|\band\b))* *\(?{_LETTER}\)?)*")
_FUNCTION_WORD = _any_of(
    "a an the and or but so then if as to of in on at by for every each from with after before than that which who "
    "when because since is are was were be will would can we i you he she it they this there not did has have had"
)
_UNIT_WORD = rf"(?!{_FUNCTION_WORD})[^\W\d_]+(?:['/-][a-z]+)*(?:\^\{{?\d\}}?)?"
_UNIT = re.compile(rf"(?: and a half\b)?(?: ?{_UNIT_WORD}){{0,3}}")

# Sentences and their clauses.
_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\\!)(?<!\b[A-J]\.)(?<!\b(?:Mr|Ms|Dr|Rs|sq|vs)\.)(?<!Mrs\.)(?<!i\.e\.)\s+|(?<=。)\s*|\s*\n\s*"
)
_PHRASE_END = re.compile(f"{_SENTENCE_END.pattern}|</")
_JSON_VALUE_END = re.compile(r'\n|,\s*"|\}\s*\Z')
_MARKUP = re.compile(r"<[/|]?\w+\|?>|```\w*|\\end\{(?:align|equation)\w*\*?\}")
_OPTION = re.compile(r"\W{0,3}[A-J][.):] ")
_BULLET = re.compile(r"^[ \t]*(?:[-*•]|\d{1,2}[.)])[ \t]+(?=\S)", re.MULTILINE)
_PLAN = re.compile(
    _any_of(r"let's let\s(?:us|me)(?!\sknow) (?:we|I)\s(?:\w+\s)?(?:need|have|want)\sto step\s\d+ suppose")
    + r"|^(?:First|Next)\b|^To [^,]*$"
)
_GOES_ON = re.compile(r"(?:Then|Now|But|However|Wait)\b")
_ASIDE = re.compile(
    rf"(?<=\s)\((?!or |[^()]{{0,40}}{_GUESS})[^()]*\)(?=[.,]|\s[a-z]{{2}}|\s*$)"
    r"|\b(?:because|since|as there|which is the)\b.*?(?=, so |$)"
)
_PREMISE = re.compile(rf"^.*(?:{_any_of('so therefore thus hence')}|\b(?:means|say|see) that\b|所以|因此)")
_LEADING_CLAUSE = re.compile(r"^,? ?(?i:to|if|since|because|after|when|given) .*?, ")
_WORKING = re.compile(r"\d\)?(?: ?[+*]| [-/x]| times| plus| minus| ?\N{MULTIPLICATION SIGN}) ?[$(]{0,2}\d")
_WORKING_OR_RESULT = re.compile(rf"({_WORKING.pattern}[\d.]*\)?(?: [a-z]+)?), or (?=\$?\d)")  # 24 + 14, or 38
_STATED = re.compile(
    rf"(?:{_any_of('is are was were be equals get gives равно')}|(?:equal|equivalent) to|total of|gives us"
    r"|[:=是为]|等于)(?: (?:indeed|just|simply|about|approximately|only|exactly))?[\s*]*\Z"
)
_PREPOSITION = re.compile(
    rf"(?<!total )(?<!equal ){_any_of('of in for after over per on at with from by to among than all the each')}"
    r" (?:first |last )?\Z|\bto (?:buy|save|earn|make|cover|travel|reach|pay) \Z"
)

_DOUBTED = "it doubts or denies its answer"
_SEVERAL = "it gives several answers"
_UNFINISHED = "it ends without an answer"


@dataclass(frozen=True)
class _Value:
    """A stretch of maths in a sentence, with the text on either side."""

    before: str
    text: str
    after: str


def normalised(text: str) -> str:
    """The text with plain spaces, signs and digits of any script as ASCII, and without GSM8K's <<1+2=3>> notes."""
    text = re.sub(r"<<[^<>\n]{0,200}>>|\r", "", text)
    text = re.sub(r"\b([ap])\. ?m\b\.?", r"\1m", text, flags=re.IGNORECASE)
    if text.isascii():
        return text
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
    text = re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)
    signs = "\N{MINUS SIGN}\N{EN DASH}\N{FRACTION SLASH}\N{RIGHT SINGLE QUOTATION MARK}\N{ARABIC DECIMAL SEPARATOR}"
    return text.translate(str.maketrans(signs, "--/'."))


def is_marked(text: str) -> bool:
    return bool(_BOX.search(text) or _MARK.search(text))


def prose_words(text: str) -> list[str]:
    """The words that stand outside of LaTeX."""
    return _PROSE.findall(re.sub(f"{_DELIMITED}|{_TEXT}", " ", text.replace("\n", " ")))


def maths_in(text: str) -> list[str]:
    """Each stretch of maths in a text's last lines."""
    return [run[0] for run in _RUN.finditer(text[-_WINDOW:]) if re.search(r"\d|\\[a-zA-Z]|[π∞]|[+^]", run[0])]


@dataclass(frozen=True)
class Finder:
    """The search for an answer in a normalised text, with what it knows of the episode. It raises NoAnswer."""

    prompt: str = ""
    is_choice: bool = False  # whether the answer is a letter, and not a number
    is_phrase: bool = False  # whether its words belong to it, as in "March 4"
    is_cut_off: bool = False

    def find(self, text: str) -> str:
        """The last marked answer, unless what follows takes it back."""
        text = text.lstrip()
        boxes = _boxes(text)
        since = boxes[-1][2] if boxes else 0
        for mark in reversed(deque(_MARK.finditer(text, since), maxlen=3)):
            if marked := self._after_mark(text, mark, follows_box=bool(boxes)):
                answer, end = marked
                break
        else:
            if not boxes:
                return self._conclusion(text)
            answer = _listed(text, boxes)
            end = since
        if retraction := _RETRACTION.search(text, end):
            return self._conclusion(text[retraction.start() :], is_whole=False)
        if _DENIED_AFTER.match(text, end):
            raise NoAnswer(_DOUBTED)
        rival = _RIVAL_AFTER.match(text, end)
        return f"{answer} or {rival['rival']}" if rival and not _is_conversion(rival) else answer

    def field(self, text: str) -> str:
        """The answer in a text that was meant to hold it alone."""
        text = text.replace("<answer>", "").strip()
        if len(text) > LONGEST_ANSWER or is_marked(text) or _SENTENCE_END.search(text):
            return replace(self, is_cut_off=False).find(text)
        if not (bare := _bare(text)):
            raise NoAnswer("its answer is empty")
        if self.is_phrase or not prose_words(bare) or not self._values(text):
            return bare
        return self._stated(text)

    def _after_mark(self, text: str, mark: re.Match[str], follows_box: bool) -> tuple[str, int] | None:
        """The answer that a mark announces and where it ends, or None if it announces none."""
        window = text[mark.end() : mark.end() + _WINDOW]
        if mark["tag"]:
            content, closing, _ = window.partition("</answer>")
            if not closing:
                return None
            return self._with_rival(text, mark.start(), self.field(content)), mark.end() + len(content + closing)
        start = len(window) - len(window.lstrip(" \t\n*:"))
        ends = _JSON_VALUE_END if '"' in mark[0] else _PHRASE_END
        ending = ends.search(_with_displays_on_one_line(window), start)
        if self.is_cut_off and not ending:
            return None
        stop = ending.start() if ending else len(window)
        content = window[start:stop].replace("\n", " ").strip()
        end = mark.end() + stop
        words = len(prose_words(content))
        opens_with_words = len(prose_words(" ".join(content.split()[:3]))) == 3
        is_working = (opens_with_words and words > 3) or bool(re.search(r"\d *=", content))
        goes_on = bool(re.search(r"\d", text[end:])) or (self.is_cut_off and not mark["line"])
        if not content or _REMARK.match(content) or (follows_box and words) or (is_working and goes_on):
            return None
        if _DENIED_MARK.search(text[max(0, mark.start() - 60) : mark.start()]) or content.endswith("?"):
            raise NoAnswer(_DOUBTED)
        if not mark["line"]:
            content = content.rstrip("!")  # on an answer's own line, it is a factorial
        return self._with_rival(text, mark.start(), self.field(content)), end

    def _with_rival(self, text: str, start: int, answer: str) -> str:
        """The answer, and any that the same words gave just before it."""
        before = text[max(0, start - 100) : start]
        lead, found, _ = text[start : start + 100].partition(answer)
        if not (lead and found):
            return answer
        earlier = re.search(rf"{re.escape(lead)}(-?[\d.,/]*\d|[A-J])(?:</answer>)?\W*(?:\w{{2,3}}\W+){{0,2}}\Z", before)
        return f"{earlier[1]} or {answer}" if earlier and earlier[1] != answer else answer

    def _conclusion(self, text: str, is_whole: bool = True) -> str:
        """What the last sentence with a value states. A courtesy or two may follow it."""
        window = _BULLET.sub("", text[-_WINDOW:]) if "\n" in text.strip() else text[-_WINDOW:]
        window = _with_displays_on_one_line(_MARKUP.sub("\n", window))
        sentences = [each for each in _SENTENCE_END.split(window.strip()) if re.search(r"\w|[π∞]", each)]
        if not sentences:
            raise NoAnswer("it gives no answer")
        is_alone = is_whole and len(sentences) == 1 and len(text) <= _WINDOW
        is_bare = not prose_words(sentences[-1]) and "=" not in sentences[-1]
        if self.is_cut_off and not (is_alone and (is_bare or sentences[-1].endswith((".", "。")))):
            raise NoAnswer("it was cut off before a final answer")
        if is_alone and not self._values(sentences[0]) and len(sentences[0].split()) <= 3:
            return _bare(sentences[0])
        for index in reversed(range(len(sentences))[-3:]):
            sentence = sentences[index]
            if self._values(sentence):
                return self._closing(sentence, sentences[index - 1] if index else "")
            if _PLAN.search(sentence) or _GOES_ON.match(sentence) or _RETRACTION.search(sentence) or _is_open(sentence):
                break
        raise NoAnswer(_UNFINISHED)

    def _closing(self, sentence: str, previous: str) -> str:
        """The answer in a closing sentence, and any that the same words gave in the one before."""
        if len(sentence) > LONGEST_ANSWER or _is_open(sentence) or sentence.endswith("?"):
            raise NoAnswer(_UNFINISHED)
        last_words = self._values(sentence)[-1].after
        if sentence[-1].isalpha() and not self.is_choice and (", " in last_words or len(last_words.split()) > 5):
            raise NoAnswer(_UNFINISHED)
        if _OPTION.match(sentence) and _OPTION.match(previous):
            raise NoAnswer(_SEVERAL)
        if (self.is_phrase or not prose_words(sentence)) and not re.match(_OR, sentence):
            answer = _bare(sentence.rstrip("!"))
        elif len(sentence.split()) > 3 and _bare(sentence).casefold() in self.prompt.casefold():
            raise NoAnswer("it repeats the prompt")
        else:
            answer = self._stated(sentence)
        lead, _, rest = sentence.rpartition(answer.rpartition("= ")[2])
        twin = re.fullmatch(rf"{re.escape(lead)}(-?[\d.,/]*\d|[A-J]){re.escape(rest.rstrip('.'))}[.,]?", previous)
        return f"{twin[1]} or {answer}" if twin else answer

    def _stated(self, sentence: str) -> str:
        """The one value that a sentence states, with its unit."""
        if re.match(rf"\W*{_OR}", sentence):
            raise NoAnswer(_SEVERAL)
        clause = _WORKING_OR_RESULT.sub(r"\1 = ", sentence)
        if not self.is_choice:
            for needless in (_ASIDE, _PREMISE, _LEADING_CLAUSE):
                shorter = needless.sub("", clause)
                if self._values(shorter):
                    clause = shorter
        values = self._values(clause)
        if any(re.search(rf"(?:{_OR}|{_GUESS})(?:it is|[\s*$])*\Z", value.before) for value in values[1:]):
            raise NoAnswer(_SEVERAL)
        is_plan = _PLAN.search(clause) or (clause.startswith("To ") and "," in values[-1].after)
        if is_plan and not any(map(_is_stated, values)):
            raise NoAnswer(_UNFINISHED)
        value = self._foremost(values)
        if _DENIED_BEFORE.search(value.before[-60:]) or _DENIED_AFTER.match(value.after):
            raise NoAnswer(_DOUBTED)
        unit = None if self.is_choice else _UNIT.match(value.after.removeprefix("**"))
        answer = _result_of(value.text) + (unit[0] if unit else "")
        if not answer:  # as in "We compute 3 + 4 =."
            raise NoAnswer(_UNFINISHED)
        return answer

    def _foremost(self, values: list[_Value]) -> _Value:
        """The one value that stands out: in bold, worked out, new since the prompt, or after a word such as "is"."""
        given = set(_numbers(self.prompt))
        preferences: list[Callable[[_Value], bool]] = [
            lambda value: value.before.count("**") % 2 == 1,
            lambda value: not re.search(rf"{_NOT} \Z", value.before),
            lambda value: "=" in value.text or not _WORKING.search(value.text),
            lambda value: not set(_numbers(value.text)) <= given or _is_stated(value),
            lambda value: not _PREPOSITION.search(value.before) or "=" in value.text,
            lambda value: "=" in value.text or not set(_numbers(value.text)) <= given,
            _is_stated,
        ]
        for is_preferred in preferences:
            values = [value for value in values if is_preferred(value)] or values
        if "=" in values[-1].text:
            values = values[-1:]
        if len({_bare(value.text) for value in values}) > 1:
            raise NoAnswer("its last sentence has several values, and none stands out as the answer")
        return values[-1]

    def _values(self, sentence: str) -> list[_Value]:
        """Its numbers and formulas, or its letters if the answer is a choice. A list of them is one value."""
        if self.is_choice:
            return [_Value(sentence[: m.start()], m[0], sentence[m.end() :]) for m in _LETTERS.finditer(sentence)]
        values = []
        for run in _RUN.finditer(_BOLD.sub("\0\0", sentence)):
            text = _trimmed(run[0])
            start = run.start() + run[0].find(text)
            after = sentence[start + len(text) :]
            is_name = re.fullmatch(r"\d+(?:st|nd|rd|th)", text) or re.match(r"-[a-z]{2}", after)
            if re.search(r"\d|\\[a-zA-Z]|[π∞]|\w ?[+^=] ?\w", text) and not (is_name and after.strip(" .")):
                values.append(_Value(sentence[:start], text, after))
        return values


def _boxes(text: str) -> list[tuple[int, str, int]]:
    """The last boxes that hold anything, as (start, content, end)."""
    boxes: list[tuple[int, str, int]] = []
    for box in deque(_BOX.finditer(text), maxlen=_MOST_BOXES):
        if box["bare"]:
            boxes.append((box.start(), box["bare"], box.end()))
            continue
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", text[box.end() : box.end() + LONGEST_ANSWER]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                if content := text[box.end() : box.end() + brace.start()].strip():
                    boxes.append((box.start(), content, box.end() + brace.end()))
                break
        else:
            boxes.append((box.start(), "", box.end()))
    if boxes and not boxes[-1][1]:
        raise NoAnswer(f"its last box is not closed within {LONGEST_ANSWER:,} characters")
    return boxes


def _listed(text: str, boxes: list[tuple[int, str, int]]) -> str:
    """The last box, with those that stand in a list with it. A box after more prose replaces the ones before."""
    start, answer, end = boxes[-1]
    seen = {answer}
    if re.match(r"[$ ]{0,2}\\?%", text[end:]):
        answer += "%"
    for earlier_start, content, earlier_end in reversed(boxes[:-1]):
        between = text[earlier_end:start]
        is_rival = re.search(rf"{_GUESS}|{_OR}", between) and len(between) < 60 and not _RETRACTION.search(between)
        if len(between) > 200 or not (is_rival or _BETWEEN_LISTED.fullmatch(between)):
            break
        if content not in seen:
            answer = f"{content}{' or' if is_rival else ','} {answer}"
        seen.add(content)
        start = earlier_start
    before = text[max(0, start - 60) : start]
    if rival := _RIVAL_BEFORE.search(before):
        return f"{rival[1]} or {answer}"
    if _DENIED_BOX.search(before):
        raise NoAnswer(_DOUBTED)
    return answer


def _is_conversion(rival: re.Match[str]) -> bool:
    """Whether what follows "or" is the same amount in another unit, as in "90 minutes, or 1.5 hours"."""
    return bool(rival["own_unit"] and rival["unit"]) and rival["own_unit"][:3] != rival["unit"][:3]


def _with_displays_on_one_line(text: str) -> str:
    """The text at the same length, with no line break inside a displayed formula."""
    return re.sub(r"\$\$.*?\$\$|\\\[.*?\\\]", lambda display: display[0].replace("\n", " "), text, flags=re.DOTALL)


def _bare(text: str) -> str:
    """Without emphasis, emoji, quotes and closing punctuation."""
    text = re.sub(r"[\u2700-\u27bf\U0001f300-\U0001faff]", "", _BOLD.sub("", text))
    return text.strip().lstrip("*`\"' ").rstrip("*`\"'.。,; ")


def _trimmed(run: str) -> str:
    """A stretch of maths without the sentence's own brackets, dashes and emphasis."""
    run = re.sub(r"^(?:[*_)\],]|- |and |or |to | )+|(?:[-*_(\[, ]|\b(?:and|or|to)\b)+$", "", run)
    excess = run.count("(") + run.count("[") - run.count(")") - run.count("]")
    if excess > 0:
        return run.removeprefix("(") if run.startswith("(") else run.rpartition(" (")[0] or run
    return run.removesuffix(")") if excess else run


def _result_of(run: str) -> str:
    """The right-hand side of working in prose, whose left may have begun among the words: "2 pens * 3 = 6"."""
    left, _, right = run.rpartition("=")
    if re.search(_OR, run) or re.search(_DELIMITED, run) or re.search(r"\b[a-z] *=.*(?:,|and) *[a-z] *=", run):
        return run.removeprefix("=").strip()
    return run if re.fullmatch(r" *[a-zA-Z] *", left) else right.strip().removeprefix("≈").strip()


def _is_open(sentence: str) -> bool:
    """Whether a sentence breaks off."""
    return bool(re.search(rf"(?:[,:=+/(-]|\s\*|\.\.\.|(?<![A-J\d]){_FUNCTION_WORD}(?<![AIi]))\Z", sentence[-20:]))


def _is_stated(value: _Value) -> bool:
    is_announced = _STATED.search(value.before[-40:]) or re.match(r" is (?:the )?correct", value.after)
    return "=" in value.text or bool(is_announced)


def _numbers(text: str) -> list[str]:
    return re.findall(r"\d+(?:\.\d+)?", text.replace(",", ""))


def reference_result(answer: str) -> str:
    """The result in a row's answer, which may be a whole solution. Raises ValueError if `math` could not score it."""
    number = answer.rpartition("#### ")[2]
    if _PLAIN_NUMBER.fullmatch(number):  # spares a million rows a minute's search
        return number
    result = normalised(answer).strip()
    if is_marked(result):
        try:
            return Finder().find(result)
        except NoAnswer as why:
            problem = f"has no final result: {why}"
    elif len(result) > LONGEST_ANSWER or _is_prose(result):
        problem = "is prose with no marked result"
    elif result.lower() in ("nan", "null", "n/a") or not re.search(r"[\w∞∅]", result):
        problem = "stands for a missing value"
    else:
        return result
    raise ValueError(
        f"the answer {answer!r:.60} {problem}, so `math` cannot score it. "
        "Give the result alone or in \\boxed{}, or leave the row out with data.transform"
    )


def _is_prose(answer: str) -> bool:
    """Whether it is a sentence, and not a value, a quantity such as "14 (toy cars)" or a name such as "no solution"."""
    if _QUANTITY.fullmatch(answer):
        return False
    number = re.search(r"\d", answer)
    opening = prose_words(answer[: number.start()].partition("$")[0]) if number else []
    return len(opening) > 1 or len(prose_words(answer)) > _MOST_WORDS
