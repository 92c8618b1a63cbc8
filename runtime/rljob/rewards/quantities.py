"""An answer as a value and a unit, with the value respelt as the LaTeX that math-verify reads rightly."""

import re
from dataclasses import dataclass
from decimal import Decimal

TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mbox) *\{([^{}]*)\}")
# Applied in order. They turn what people and models write into the LaTeX that math-verify reads rightly.
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\\(?:begin|end)\{(?:align|equation|gather)(?:ed)?\*?\}|\\(?:left|right)(?![a-z])\.?|\\displaystyle|\\! *": "",
        r"^(?:about|approximately|Rs\.?) ": "",
        r"(?<=\d)\.(?=/)": "",
        r"\\mathbf *\{([^{}]*)\}|\\boxed\{([^{}]*)\}": r"\1\2",
        r"(?<!\\)\\[()\[\]]|\\?\$|[€£¥₹₽]": "",
        r"(?<!\\)\\[,;: ]|\\q?quad|~|\s": " ",
        r"\\[dtc]frac": r"\\frac",
        r"\\frac *(\d|\{\d+\}) *(\d)": r"\\frac{\1}{\2}",
        r"\\frac *(\d) *\{": r"\\frac{\1}{",
        r"\{\{(\d+)\}\}(?=\{)": r"{\1}",
        r" ?\{, ?\} *": ",",
        r"\\%| *\b(?:percent|per cent)\b": "%",
        r"\^ *\{? *\\circ(?: *\})?|\\degree": "°",
        r"(?<=[\d)])\*\*(?=[\d(-])": "^",
        r"\^ *(-?\d+)": r"^{\1}",
        r"√ *(\d+(?:\.\d+)?|[a-z])": r"\\sqrt{\1}",
        r"(?:√|(?<!\\)sqrt) *\(([^()]*)\)": r"\\sqrt{\1}",
        r"∛ *(\d+)": r"\\sqrt[3]{\1}",
        r"√": r"\\sqrt",
        r"π|(?<![\\A-Za-z])pi\b": r"\\pi ",
        r"\N{MULTIPLICATION SIGN}|(?<=\d) +x +(?=\d)|(?<=\d)x(?=10\^)": r"\\times ",
        r"[·⋅]": r"\\cdot ",
        r"÷": r"\\div ",
        r"±": r"\\pm ",
        r"\\varnothing": r"\\emptyset",
        r"∞": r"\\infty ",
        r"≤|<=": r"\\le ",
        r"≥|>=": r"\\ge ",
        r"≠": r"\\ne ",
        r"≈": r"\\approx ",
        r"\N{UNION}": r"\\cup ",
        r"(?<=\d) and a half": " 1/2",
        r" +": " ",
    }.items()
]
_GROUPED = re.compile(r"(?<![\d.])[1-9]\d{0,2}(?: \d{3})+(?![\d/])")
_WITH_COMMAS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{2})*(?:,\d{3})+(?!,?\d)")
SCIENTIFIC = re.compile(
    r"(?<![\w.^])(\d+(?:\.\d*)?)(?:[eE]([-+]?\d{1,3})(?!\d)| ?(?:\\times|\\cdot|\*) ?10\^\{([-+]?\d{1,3})\})"
)
_MIXED_NUMBER = re.compile(r"(?<![\w.,/^])(\d+) (\d+)/(\d+)(?!\.?\d)")

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"bn": 10**9, "lakh": 10**5, "crore": 10**7}
_SCALES |= {"万": 10**4, "亿": 10**8, "тысяч": 10**3, "тыс": 10**3, "миллионов": 10**6, "млн": 10**6, "млрд": 10**9}
_SCALE = re.compile(rf"({'|'.join(_SCALES)})s?\b|([万亿])", re.IGNORECASE)
_MEASURES = {
    spelling: spellings.split()[0]
    for spellings in (  # noqa: SIM905
        "mm millimeter millimetre 毫米, cm centimeter centimetre 厘米 см, m meter metre 米 м, "
        "km kilometer kilometre 千米 公里 км, in inch inches, ft foot feet, yd yard, mi mile, mg milligram, g gram 克, "
        "kg kilogram 千克 кг, lb pound, oz ounce, ton tonne, ml milliliter millilitre, l liter litre, gal gallon, "
        "ms millisecond, s sec second 秒, min minute 分钟, h hr hour 小时, day 天, week, month, yr year, am, pm, "
        "dollar usd, cent, euro, c celsius, f fahrenheit, k kelvin, j joule, kj, w watt, kw, hz, khz, ev, kev, mev, "
        "nm, jan january, feb february, mar march, apr april, may, jun june, jul july, aug august, sep september, "
        "oct october, nov november, dec december"
    ).split(", ")
    for spelling in spellings.split()
}
# One or two letters are variables, as in 2t and 2 ab, unless they are a common unit or stand among words.
_UNIT_WORD = (
    r"(?:(?<=\()[A-Za-z' -]{4,}(?=\))"
    r"|(?<=[ /(°])(?:[A-Za-z][A-Za-z']{2,}(?:-[a-z]+)*|[A-Za-z]-[a-z]{3,}|[A-Za-z]{2}(?= [a-z]{3})"
    r"|[kcmnd]m|[km][gJWVlLs]|ft|in|mi|yd|lb|oz|hr|sq|cu|[apAP][mM]|Hz|eV|of)"
    r"|(?<=[a-z]{3} )[A-Za-z]+|(?<=/)[a-z]|(?<=\d )[mgshLNJVWK]"
    r"|(?<=\d)(?:[kcm]m|[km]g|m[lL]|ft|lbs?|oz|mph|min|hrs?|[ap]m|st|nd|rd|th)"
    r"|°[CF]?|(?<=° )[CF]|[^\W\d_A-Za-z\u0370-\u03ff]++)(?![A-Za-z])"
)
# The unit that ends an answer, in which each \text{...} has become \0...\0.
_UNIT = re.compile(rf"(?<=[\w}})%]) ?\(?(?:(?:{_UNIT_WORD}|\0[^\0\d]*\0)(?:\^\{{-?\d\}})?[ /.()]{{0,2}})++\Z")
# Words after a number that change its value, and so are no unit.
_ARITHMETIC = re.compile(
    r"^(?:and|squared|cubed|times \w+|over|to the)\b|\b(?:or|not|maybe|half|halves|third|sin|cos|tan|log|abc|xyz"
    r"|(?:four|fif|six|seven|eigh|nin|ten|twelf|\w+teen|\w+tie|hundred|thousand|\w+illion)th"
    r"|least|most|pi|plus|minus|divided|multiplied|root|sqrt|factorial|или)s?\b(?! grade)|或",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Quantity:
    """An answer, respelt for math-verify and parted from its unit."""

    latex: str
    measures: tuple[str, ...] = ()  # the units in it that we know, as ("km", "h")
    words: frozenset[str] = frozenset()  # all of its unit's words, in the singular
    is_percent: bool = False


def units_differ(expected: Quantity, given: Quantity, is_meant_as_unit: bool) -> bool:
    """Either may leave its unit out. In a sentence, the words after a number need not be one: "5 more"."""
    if expected.measures and given.measures:
        return expected.measures != given.measures
    return is_meant_as_unit and bool(expected.words and given.words) and expected.words.isdisjoint(given.words)


def _respelt(text: str) -> str:
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip().removesuffix(".").strip()


def plain(text: str) -> str:
    """Respelt, with the words of any \\text{} laid bare."""
    return _respelt(TEXT_COMMAND.sub(r" \1 ", TEXT_COMMAND.sub(r" \1 ", text)))


def spelling_key(text: str) -> str:
    """What two answers share if they are written alike."""
    return re.sub(r"(?<!\d) | (?!\d)|(?<=_)\{(\d+)\}|^0(?=\d:)", r"\1", plain(text)).casefold()


def quantity_of(answer: str, prompt: str) -> Quantity:
    """An answer's value and unit. "million" and the like go into the value, unless the prompt asks for millions."""
    text = _respelt(answer)
    if whole := TEXT_COMMAND.fullmatch(text):
        text = _respelt(whole[1])
    text = re.sub(r"\\(?:text|mathrm) ?\{ ?([ei%]|-?[\d.,]+) ?\}", r"\1", text)
    unit = ""
    marked = TEXT_COMMAND.sub("\0\\1\0", text)
    if found := _UNIT.search(marked):
        value = marked[: found.start()]
        tail = " ".join(re.sub(r"[\0()]", " ", found[0]).split())
        ends_in_command = re.search(r"\\[a-z]+\Z(?<!\\pi)", value)
        if re.search(r"\d|\\pi", value) and not ends_in_command and not _ARITHMETIC.search(tail):
            unit = tail
            text = re.sub("\0([^\0]*)\0", r"\\text{\1}", value).strip()
    text = _with_plain_numbers(text)
    while scale := _SCALE.match(unit):
        if re.search(rf"(?:many|in|of) {scale[0]}|多少{scale[0]}", prompt):
            break
        factor = _SCALES[(scale[1] or scale[2]).lower()]
        is_plain = re.fullmatch(r"-?\d*\.?\d+", text)
        text = decimal_text(Decimal(text) * factor) if is_plain else f"({text}) \\cdot {factor}"
        unit = unit[scale.end() :].strip()
    if re.match("(?i)[ap]m", unit):
        text = text.removesuffix(":00")
    measures = _measures(unit) or (("dollar",) if "\\$" in answer or answer.count("$") == 1 else ())
    words = frozenset(word.removesuffix("s") for word in re.findall(r"[^\W\d_]+", unit.lower()))
    return Quantity(text.removesuffix("%").strip(), measures, words, text.endswith("%"))


def _with_plain_numbers(text: str) -> str:
    """Numbers without thousands separators or exponents, and 1 1/2 as LaTeX writes it."""
    text = _GROUPED.sub(lambda number: number[0].replace(" ", ""), text)
    if not re.search(r"[(\[]|\\\{", text):  # where a comma parts coordinates
        text = _WITH_COMMAS.sub(lambda number: number[0].replace(",", ""), text)
    text = SCIENTIFIC.sub(lambda number: decimal_text(Decimal(f"{number[1]}e{number[2] or number[3]}")), text)
    return _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", text)


def decimal_text(number: Decimal) -> str:
    digits = format(number, "f")
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def _measures(unit: str) -> tuple[str, ...]:
    unit = unit.lower().replace("mph", "mi/h").replace("kph", "km/h")
    names = (_MEASURES.get(word) or _MEASURES.get(word.removesuffix("s")) for word in re.findall(r"[^\W\d_]+", unit))
    known = [name for name in names if name]
    if not known or known[0] in ("dollar", "cent", "euro"):  # whether or not it goes on with "per day"
        return tuple(known[:1])
    powers = [power for power, sign in (("2", r"\bsq|2"), ("3", r"\bcu|3")) if re.search(sign, unit)]
    return (*known, *powers)
