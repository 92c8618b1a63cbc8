"""The `math` reward: whether a completion's final answer equals a right one.

math-verify parses and compares. This keeps from it what it would misread (units, words, times, separators) and what it
must not work out: arithmetic that the model left undone, and values too large to compute.
"""

import contextlib
import functools
import logging
import math
import re
import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import math_verify
import sympy
from sympy import preorder_traversal

from rljob.core.episode import CUT_OFF, Message, StopReason
from rljob.rewards import final_answer, quantities
from rljob.rewards.final_answer import Finder, reference_result
from rljob.rewards.quantities import Quantity, decimal_text, plain, quantity_of, spelling_key, units_differ
from rljob.rewards.text import NoAnswer, answers, last_match, searched_by

# It warns that its own time-outs are off. They go by the wall clock, so a busy machine would turn right answers to 0.
logging.getLogger("math_verify").setLevel(logging.ERROR)
_LATEX = math_verify.LatexExtractionConfig()
_WHOLE_WITH_UNITS = replace(_LATEX, normalization_config=replace(_LATEX.normalization_config, units=False))

_CPU_SECONDS = 3.0
_MOST_DIGITS = 20_000

_DECIMAL_COMMA = re.compile(r"-?(?:\d+|\d{1,3}(?:\.\d{3})+),\d+")
_NUMBER = re.compile(r"[-+]? ?(?:\d+\.?\d*|\.\d+)")
_FRACTION = re.compile(r"[-+]? ?(?:(?:\d+ ?)?\\frac ?\{ ?-? ?\d+ ?\} ?\{ ?-?\d+ ?\}|\d+ ?[/:] ?-?\d+)")
_CHOICE = re.compile(r"(?i:option |choice )?(?:\(([A-Ja-j])\)|([A-J])(?:[.):]|$)|([a-j])$)(?: ?([^-+*/^=].*|-\d.*))?")
_WITH_ASIDE = re.compile(r"(?P<value>[^()]+) \((?:or )?(?P<aside>[^()=]+)(?:= ?(?P=value))?\)")
# A time, a date, a range or a number in another base, which math-verify would divide, subtract or take for decimal.
_NOTATION = re.compile(r"\d\d?:[0-5]\d(?::\d\d)?|\d+(?:-\d+)+|\d+([/.])\d+\1\d+|-?[\dA-F.]*\d[A-F]*_\{?\d+\}?")
# Letters and then a number, with no sign of a formula. 0x1F, March 4 and 5 ft 3 in are no products.
_PHRASE = re.compile(r"(?!.*\b(?:and|or|mod|ln|log|sin|cos|tan|sqrt)\b)(?=.*[A-Za-z] ?\d)[\w ,.]+")

_OPERATION = re.compile(
    r"\\(?:binom|dbinom|choose|div|sum|prod|int|lim|gcd|lcm|det|b?mod|max|min|lfloor|lceil)(?![a-z])"
)


class _TooLarge(BaseException):
    """A value cannot be worked out in time. It is no Exception, since math-verify would swallow that."""


def score(
    completion: str,
    answer: Any,
    pattern: str | None = None,
    stop_reason: str = StopReason.END,
    messages: Sequence[Message] = (),
) -> dict[str, Any]:
    """1 if the completion's final answer equals a right one, with what was `read` and maybe `why` it got 0."""
    rights = [option for right in answers(answer) for option in _letter_and_value(reference_result(right))]
    prompt = next((message.get("content") for message in reversed(messages) if message.get("role") == "user"), "")
    prompt = final_answer.normalised(str(prompt))
    results = [_score_against(completion, right, pattern, stop_reason in CUT_OFF, prompt) for right in rights]
    return max(results, key=lambda result: (result["reward"], result["read"] is not None))


def _score_against(completion: str, right: str, pattern: str | None, is_cut_off: bool, prompt: str) -> dict[str, Any]:
    is_choice = bool(re.fullmatch("[A-J]", right))
    is_phrase = bool(_PHRASE.fullmatch(plain(quantity_of(right, prompt).latex)))
    try:
        read = _read(completion, pattern, Finder(prompt, is_choice, is_phrase, is_cut_off))
    except NoAnswer as why:
        return {"reward": 0.0, "read": None, "why": str(why)}
    try:
        with _cpu_limit(_CPU_SECONDS):
            is_right = _is_choice(read, right) if is_choice else _is_right(read, right, prompt)
    except NoAnswer as why:
        return {"reward": 0.0, "read": read, "why": str(why)}
    except _TooLarge:
        return {"reward": 0.0, "read": read, "why": "it is too large to work out"}
    except (ArithmeticError, NotImplementedError, RecursionError, TypeError, ValueError):  # sympy's, as for 0/0
        return {"reward": 0.0, "read": read, "why": "it has no value that can be compared"}
    return {"reward": float(is_right), "read": read}


def _read(completion: str, pattern: str | None, finder: Finder) -> str:
    text = searched_by(pattern, completion)
    if pattern is not None:
        field = last_match(pattern, text)
        if not (finder.is_cut_off and text.endswith(field)):
            return finder.field(final_answer.normalised(field))
        if not final_answer.is_marked(field):
            raise NoAnswer("it was cut off before a final answer")
        text = field
    return finder.find(final_answer.normalised(text))


@contextlib.contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """Stops what `_digits` cannot foresee, such as a binomial that the parser itself works out."""

    def stop(*_: Any) -> None:
        raise _TooLarge

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def _letter_and_value(answer: str) -> list[str]:
    """Both parts of a choice such as "(C) 14". Any other answer is left whole."""
    choice = _CHOICE.fullmatch(plain(answer))
    letter = choice and (choice[1] or choice[2])
    if not choice or not letter or (letter.islower() and choice[4]):
        return [answer]
    if choice[4] and re.search(r"\b[A-J][).:](?: |$)|\b(?:or|and) [A-J]\b|^(?:,|or\b)", choice[4]):
        return [answer]
    return [letter.upper(), choice[4]] if choice[4] else [letter.upper()]


def _is_choice(read: str, letter: str) -> bool:
    return _letter_and_value(read)[0].upper() == letter


def _is_right(read: str, right: str, prompt: str) -> bool:
    """Whether two answers are the same, by any of their readings. Raises NoAnswer with a reason why not."""
    if _variables_differ_in_case(read, right, prompt):
        raise NoAnswer("its variable is another")
    if spelling_key(read) == spelling_key(right):
        return True
    read = _letter_and_value(read)[-1]
    if _is_right_with_aside(read, right, prompt):
        return True
    expected = quantity_of(right, prompt)
    rivals = re.split(r",? ?\bor\b ?", plain(read))
    if len(rivals) > 1 and not re.search(r",|\bor\b|\band\b|\\pm|\\cup", expected.latex):
        if all(_is_right(rival, right, prompt) for rival in rivals):
            return True
        raise NoAnswer("it gives several answers")
    if _is_unconverted(plain(read), plain(right), prompt):
        raise NoAnswer("it repeats the prompt")
    given = quantity_of(read, prompt)
    if units_differ(expected, given, is_meant_as_unit=bool(quantities.TEXT_COMMAND.search(read))):
        raise NoAnswer("its unit is another")
    for expected_latex, given_latex in _readings(expected, given):
        if spelling_key(expected_latex) == spelling_key(given_latex):
            return True
        results = [] if _is_text(expected_latex, given_latex) else _results(given_latex, expected_latex)
        if any(_equals(expected_latex, result, prompt) for result in results):
            return True
    return False


def _variables_differ_in_case(read: str, right: str, prompt: str) -> bool:
    """Whether one has R where the other has r. math-verify takes them for one variable."""
    if final_answer.prose_words(right):
        return False
    formulas = (re.sub(r"\\[a-zA-Z]+", " ", quantity_of(each, prompt).latex) for each in (read, right))
    given, expected = (set(re.findall(r"(?<![a-zA-Z])[a-zA-Z](?![a-zA-Z\d])", formula)) for formula in formulas)
    return given != expected and {*map(str.lower, given)} == {*map(str.lower, expected)}


def _is_right_with_aside(read: str, right: str, prompt: str) -> bool:
    """Whether it is the right value, and then the same again in brackets. "12 (7 + 5)" is 12, and no product."""
    if parts := _WITH_ASIDE.fullmatch(plain(read)):
        with contextlib.suppress(NoAnswer):
            return _is_right(parts["value"], right, prompt) and _is_right(parts["value"], parts["aside"], "")
    return False


def _readings(expected: Quantity, given: Quantity) -> Iterator[tuple[str, str]]:
    """The pairs to compare. 3,5 is a list or 3.5, and beside a plain number 35% is 35 or 0.35."""

    def of(one: Quantity, other: Quantity) -> list[str]:
        readings = [one.latex]
        if one is expected and "\\approx" in one.latex:
            readings += [side.strip() for side in one.latex.split("\\approx") if re.search(r"\d|\\pi", side)]
        if _DECIMAL_COMMA.fullmatch(one.latex):
            readings.append(one.latex.replace(".", "").replace(",", "."))
        if one.is_percent and not other.is_percent and _NUMBER.fullmatch(readings[-1]):
            readings.append(decimal_text(Decimal(readings[-1].replace(" ", "")) / 100))
        return readings

    return ((right, read) for right in of(expected, given) for read in of(given, expected))


def _is_text(right: str, read: str) -> bool:
    """Whether the two can be equal only as text. math-verify would take a word for the product of its letters."""
    notations = [each for each in (right, read) if _NOTATION.fullmatch(each)]
    if notations and not (":" in notations[0] and "frac" in right + read):
        return True
    if _PHRASE.fullmatch(plain(right)):
        return True
    for each in (plain(right), plain(read)):
        is_product = each.islower() and (len(each) < 3 or not re.search("[aeiouy]", each) or _is_alphabetical(each))
        if re.fullmatch(r"[^\W\d_]{2,}(?: [^\W\d_]+)*", each) and (each == "no" or not is_product):
            return True
    return bool(re.search(r"\d \d", read))  # which it would add up


def _is_alphabetical(letters: str) -> bool:
    return "".join(sorted(letters)) in "abcdefghijklmnopqrstuvwxyz"


def _results(read: str, right: str) -> list[str]:
    """What an answer arrives at: the end of its working, and the exact value before that if the end is rounded."""
    sides = [side.strip(" &").removesuffix("\\\\").strip() for side in re.split(r"=|\\approx", read)]
    if len(sides) == 1 or re.search(r"[<>,;]|\\[lg]e|\b(?:or|and)\b", read):
        return [read]
    if "=" in right:
        working = re.split(r"=|\\approx", read, maxsplit=1)[1].strip()
        return [f"{sides[0]} = {result}" for result in _results(working, "")]
    before = _parsed(quantity_of(sides[-2], "").latex)
    result = _parsed(sides[-1])
    if not (_is_number(before) and _is_number(result)):
        return sides[-1:]
    if max(_digits(before), _digits(result)) > _MOST_DIGITS:
        raise _TooLarge
    rounding = 10.0 ** -len(sides[-1].partition(".")[2]) if "." in sides[-1] or "approx" in read else 1e-12
    if all(abs((before * scale - result).doit().evalf()) >= rounding for scale in (1, 100)):
        raise NoAnswer("its equation is false")
    return sides[-1:] if _NUMBER.fullmatch(sides[-2]) or rounding == 1e-12 else [sides[-1], sides[-2]]


def _equals(right: str, read: str, prompt: str) -> bool:
    """math-verify's verdict on two expressions. Raises NoAnswer if the one that was read is no finished answer."""
    if spelling_key(right) == spelling_key(read):
        return True
    expected = _parsed(right)
    given = _parsed(read)
    if expected is None or given is None:
        return False
    if (digits := max(_digits(expected), _digits(given))) > _MOST_DIGITS:
        if expected == given:
            return True
        raise _TooLarge
    if _is_undone(read, given, right, expected):
        raise NoAnswer("its arithmetic is left undone")
    if _is_copied(read, right, prompt):
        raise NoAnswer("it repeats the prompt")
    # math-verify rounds decimals to six places, and takes a difference under 1e-15 for none. Small values get more.
    sizes = [abs(part.evalf()) for tree in (expected, given) for part in preorder_traversal(tree) if _is_number(part)]
    zeros = max([0, *(-int(sympy.log(size, 10).evalf()) for size in sizes if size.is_Float and 0 < size < 1)])
    if _is_number(expected) and _is_number(given) and digits > 15:
        expected = expected.doit()
        given = given.doit()
    return math_verify.verify(
        expected, given, float_rounding=max(6, zeros + 4), numeric_precision=15 + zeros, timeout_seconds=None
    )


@functools.lru_cache(maxsize=256)
def _parsed(latex: str) -> Any:
    """math-verify's tree, with nothing worked out, or None."""
    if re.search(r"\d[eE][-+]?\d{4}", latex):
        raise _TooLarge
    trees = math_verify.parse(f"$${latex}$$", [_WHOLE_WITH_UNITS], "no_fallback", "first_match", parsing_timeout=None)
    return trees[0].as_immutable() if trees and isinstance(trees[0], sympy.MatrixBase) else next(iter(trees), None)


def _is_number(tree: Any) -> bool:
    return isinstance(tree, sympy.Expr) and bool(tree.is_number)


def _digits(tree: Any) -> float:
    """A bound on the digits that working out a tree would take."""
    if getattr(tree, "is_Rational", False):
        return math.log10(max(abs(tree.p), tree.q))
    if getattr(tree, "is_Float", False):
        return abs(float(sympy.log(abs(tree), 10))) if not tree.is_zero else 0
    inner = [_digits(part) for part in getattr(tree, "args", ())]
    if isinstance(tree, sympy.Pow | sympy.factorial | sympy.exp) and _is_number(tree.args[-1]):
        if inner[-1] > _MOST_DIGITS:
            return math.inf
        times = abs(tree.args[-1].evalf())
        return float(times) * max(inner[0], 0.3) + inner[-1] if times.is_Float else sum(inner)
    return sum(inner)


def _is_undone(read: str, given: Any, right: str, expected: Any) -> bool:
    """Whether the answer leaves work to the reader that the right one does not."""
    are_relations = isinstance(given, sympy.Rel) and isinstance(expected, sympy.Rel)
    if are_relations and len(expected.free_symbols) == 1 and _is_solved(expected) and not _is_solved(given):
        return True
    if _has_work_left(right, expected):
        return False
    should_be_value = getattr(expected, "is_Rational", False) and _is_number(given)
    return _has_work_left(read, given) or (should_be_value and not _is_value(given))


def _is_solved(relation: Any) -> bool:
    return bool(relation.lhs.is_Symbol or relation.rhs.is_Symbol)


def _is_rational(tree: Any) -> bool:
    return _is_number(tree) and bool(sympy.nsimplify(tree, rational=True).doit().is_Rational)


def _is_value(tree: Any) -> bool:
    """Whether a number is spelt with no more than fractions, powers, roots and factorials."""
    functions = (part for part in preorder_traversal(tree) if isinstance(part, sympy.Function))
    return all(isinstance(function, sympy.factorial) for function in functions)


def _has_work_left(latex: str, tree: Any) -> bool:
    if _OPERATION.search(latex):
        return True
    if getattr(tree, "is_Rational", False):  # the parser itself reduces 84/7, and adds up 7(5)
        latex = re.sub(r"^[({] ?(.*?) ?[)}]$", r"\1", latex)
        fraction = _FRACTION.fullmatch(latex)
        return bool(tree.is_Integer and latex != f"\\frac{{{tree}}}{{1}}") if fraction else not _NUMBER.fullmatch(latex)
    return any(map(_can_be_combined, preorder_traversal(tree)))


def _can_be_combined(node: Any) -> bool:
    """Whether a sum has like terms, or a product has two numbers on one side of its fraction bar."""
    if isinstance(node, sympy.Add):
        return len(sympy.Add.make_args(node.doit())) < len(node.args)
    if isinstance(node, sympy.Mul):
        factors = [each for each in node.args if each not in (1, -1) and _is_rational(each)]
        below = [factor for factor in factors if factor.is_Pow and factor.exp == -1]
        is_pair = len(node.args) == 2 and len(factors) == 2
        is_division = is_pair and (node.doit().is_Integer or node.has(sympy.Float))
        return len(below) > 1 or len(factors) - len(below) > 1 or bool(is_division)
    return False


def _is_copied(read: str, right: str, prompt: str) -> bool:
    """Whether an answer has just the numbers and letters of a formula in the prompt, as the right one does not."""
    terms = _terms(read)
    if _NUMBER.fullmatch(read) or terms == _terms(right):
        return False
    formulas = _formulas(prompt)
    if len(terms) < 2 and not _NUMBER.fullmatch(right):  # any 8 in the prompt would rule out \sqrt{8}
        return spelling_key(read) in map(spelling_key, formulas)
    return terms in map(_terms, formulas)


def _is_unconverted(read: str, right: str, prompt: str) -> bool:
    """Whether an answer is a number of the prompt's, where the right one has it in another notation."""
    if _notation(read) == _notation(right) or _terms(read) == _terms(right):
        return False
    return spelling_key(read) in map(spelling_key, _formulas(prompt))


def _notation(number: str) -> tuple[bool, bool, bool]:
    return "%" in number, bool(quantities.SCIENTIFIC.search(number)), "frac" in number or "/" in number


def _formulas(prompt: str) -> list[str]:
    whole = [plain(formula) for formula in final_answer.maths_in(prompt)]
    return [*whole, *(side for formula in whole for side in formula.split("="))]


def _terms(formula: str) -> list[str]:
    formula = formula.replace("squared", "^2").replace("cubed", "^3")
    return sorted(re.findall(r"\d+(?:\.\d+)?|[a-zA-Z]", re.sub(r"\\[a-zA-Z]+|\b[a-z]{2,}\b", " ", formula)))


_equals("0.5", "\\frac{x}{2} + \\sqrt{2}", "")  # builds the parsers once, before the processes are forked
