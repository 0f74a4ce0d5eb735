"""The text that a spreadsheet shows for a number or a date, by its format code (ECMA-376, 18.8.31).

A workbook does not say where it is read, so numbers have a decimal point, and the date formats that follow
the reader's region give ISO dates. No width is assumed: nothing is padded, or cut to fit a column.
"""

from __future__ import annotations

import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.I | re.S)
_CONDITION = re.compile(r"\[([<>=]{1,2})(-?\d+\.?\d*)\]")
_COMPARE = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "=": operator.eq, "<>": operator.ne,
}  # fmt: skip
_DIGITS = ("0", "#", "?")
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)
_REGIONAL = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}  # openpyxl's names for 14 and 22
_OTHER_LANGUAGE = re.compile(r"\[\$-(?![0-9a-f]*09\]|en)", re.I)  # the id of each English locale ends in 09
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_DAY_ZERO = datetime(1899, 12, 30)


def shown_text(value: Any, code: str) -> str:
    """`value` is a cell's as openpyxl gives it: text, a truth value, a number, a date or a time."""
    match value:
        case bool():
            return str(value).upper()
        case int() | float():
            return _number_text(value, code)
        case date() | time() | timedelta():
            return _time_text(value, _REGIONAL.get(code, code))
    texts = [section for section in _sections(code) if "@" in section]
    return (
        "".join(value if token == "@" else _literal(token) for token in texts[0]).strip() if texts else value
    )


@lru_cache(256)
def _sections(code: str) -> list[list[str]]:
    """The tokens of the formats for positive numbers, negative ones, zero and text."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency and its locale
        return token[2:-1].partition("-")[0]
    if token.startswith(("[", "_", "*")):  # a colour or a condition, and padding
        return ""
    return token[1:] if token.startswith("\\") else token.strip('"')


def _number_text(value: float, code: str) -> str:
    general = str(abs(value)) if isinstance(value, int) else f"{abs(value):.15g}"  # Excel keeps 15 digits
    tokens, sign = _section_for(value, code)
    number = Decimal(general).scaleb(2 * tokens.count("%"))
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places or not number.is_finite():
        texts = [general if token.lower() in ("general", "@") else _literal(token) for token in tokens]
        return (sign + "".join(texts)).strip()

    start, end = places[0] - (tokens[places[0] - 1 : places[0]] == ["."]), places[-1] + 1
    if fraction := re.match(r"(.*?)[0#?]+/([0#?]+|\d+)", "".join(tokens[start:])):
        end = start + len(_TOKEN.findall(fraction[0]))
        digits = _fraction(number, bool(fraction[1]), fraction[2])
    else:
        while tokens[end : end + 1] == [","]:  # each comma after the digits stands for a thousand
            number, end = number.scaleb(-3), end + 1
        digits = _decimal(number, tokens[start : places[-1] + 1])
    before, after = ("".join(map(_literal, part)) for part in (tokens[:start], tokens[end:]))
    return ((sign if re.search("[1-9]", digits) else "") + before + digits + after).strip()


def _section_for(value: float, code: str) -> tuple[list[str], str]:
    """The tokens that show this number, and its sign unless they have their own way to show that."""
    sections = [section for section in _sections(code) if "@" not in section] or [["General"]]
    sign = "-" if value < 0 else ""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, section)), None) for section in sections]
    if any(conditions):
        for section, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARE.get(condition[1], operator.eq)(value, float(condition[2])):
                return section, "" if {"-", "\\-", "(", "\\("} & set(section[:3]) else sign
        return ["General"], sign
    if value < 0 and len(sections) > 1:
        return sections[1], ""
    return sections[2 if value == 0 and len(sections) > 2 else 0], sign


def _decimal(number: Decimal, tokens: list[str]) -> str:
    """`tokens` run from the first digit to the last: #,##0.00, or 000-0000, or 0.0E+00."""
    mark = next((index for index, token in enumerate(tokens) if token.lower() in ("e+", "e-")), None)
    if mark is not None:
        whole_places = max(1, len("".join(tokens[:mark]).partition(".")[0]))
        decimals = len("".join(tokens[:mark]).partition(".")[2])
        rounded = Context(decimals + whole_places, ROUND_HALF_UP).plus(number)  # 9.99 may become 1.0E+01
        power = rounded.adjusted() // whole_places * whole_places if number else 0
        sign = "-" if power < 0 else tokens[mark][1].strip("-")
        exponent = str(abs(power)).zfill(tokens[mark:].count("0"))
        return _decimal(number.scaleb(-power), tokens[:mark]) + tokens[mark][0] + sign + exponent

    point = tokens.index(".") if "." in tokens else len(tokens)
    whole_tokens, decimal_places = tokens[:point], [token for token in tokens[point:] if token in _DIGITS]
    rounded = number.quantize(Decimal(1).scaleb(-len(decimal_places)), context=_EXACT)
    whole, _, rest = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(whole_tokens.count("0"))
    if "," in whole_tokens:
        text = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    else:
        text = ""
        for token in reversed(whole_tokens):  # digits fill their places from the right
            text = (whole[-1:] if token in _DIGITS else _literal(token)) + text
            whole = whole[:-1] if token in _DIGITS else whole
        text = whole + text
    return f"{text}.{rest.rstrip('0').ljust(decimal_places.count('0'), '0')}" if "." in tokens else text


def _fraction(number: Decimal, has_whole: bool, denominator: str) -> str:
    if denominator.isdigit() and int(denominator):
        below = int(denominator)
    else:
        below = Fraction(number).limit_denominator(10 ** len(denominator) - 1).denominator
    above = int((number * below).to_integral_value(ROUND_HALF_UP))
    if not has_whole:
        return f"{above}/{below}"
    whole, above = divmod(above, below)
    return f"{whole or ''} {above}/{below}".strip() if above else str(whole)


def _time_text(value: date | time | timedelta, code: str) -> str:
    if isinstance(value, timedelta):
        if value < timedelta(0):
            return "-" + _time_text(-value, code)
        moment = _DAY_ZERO + value
    elif isinstance(value, time):
        moment = datetime.combine(_DAY_ZERO, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    if code == "General" or (_OTHER_LANGUAGE.search(code) and re.search("mmm|ddd|[ge]", code, re.I)):
        return moment.isoformat(" ").removesuffix(" 00:00:00")  # we have no other language's names

    tokens = _sections(code)[0]
    fields = [token.lower() for token in tokens]
    if "0" not in fields:  # no part of a second is shown
        moment += timedelta(seconds=round(moment.microsecond / 1e6)) if moment.year < 9999 else timedelta(0)
    texts = _time_fields(moment, is_twelve_hour="am/pm" in fields or "a/p" in fields)
    units = [(index, field.lstrip("[")[0]) for index, field in enumerate(fields) if field in texts]
    padded = [(-1, ""), *units, (-1, "")]
    for (_, before), (index, _), (_, after) in zip(padded, units, padded[2:], strict=False):
        if fields[index] in ("m", "mm") and (before == "h" or after == "s"):
            fields[index] = f"minute {fields[index]}"
    decimals = iter(f"{moment.microsecond:06}")
    return "".join(
        next(decimals, "0") if field == "0" else texts.get(field) or _literal(token)
        for field, token in zip(fields, tokens, strict=True)
    ).strip()


def _time_fields(moment: datetime, is_twelve_hour: bool) -> dict[str, str]:
    month, day = _MONTHS.split()[moment.month - 1], _DAYS.split()[moment.weekday()]
    hour = (moment.hour % 12 or 12) if is_twelve_hour else moment.hour
    half = "AM" if moment.hour < 12 else "PM"
    seconds = (moment - _DAY_ZERO) // timedelta(seconds=1)
    texts = {"mmm": month[:3], "mmmm": month, "mmmmm": month[0], "ddd": day[:3], "dddd": day}
    texts |= {"am/pm": half, "a/p": half[0]}
    texts |= dict.fromkeys(("y", "yy"), f"{moment.year % 100:02}")
    texts |= dict.fromkeys(("yyy", "yyyy"), str(moment.year))
    for short, long, number in [
        ("m", "mm", moment.month),
        ("d", "dd", moment.day),
        ("h", "hh", hour),
        ("minute m", "minute mm", moment.minute),
        ("s", "ss", moment.second),
        ("[h]", "[hh]", seconds // 3600),
        ("[m]", "[mm]", seconds // 60),
        ("[s]", "[ss]", seconds),
    ]:
        texts |= {short: str(number), long: f"{number:02}"}
    return texts
