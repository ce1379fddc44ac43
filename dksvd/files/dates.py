"""Dates as people write them. A date is the number of seconds since 1970 began, in UTC."""

import re
from datetime import datetime, timedelta

from dksvd.data.table import DAY_FIRST, MONTH_FIRST

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
EPOCH = datetime(1970, 1, 1)

_MONTH = rf"(?P<month>{'|'.join(MONTHS)})[a-z]{{0,6}}\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
_TIME = (
    r"(?:(?:T|:|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?"
    r"\s?(?P<half>[ap]m)? ?(?:Z|UTC|GMT|(?P<east>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?"
)
FORMS = [
    re.compile(form + _TIME, re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        # The look-ahead spares codes and versions such as 1.2.10.
        rf"(?!\d[-.]\d\d?[-.]\d\d$)(?P<first>\d\d?)[-/.] ?(?P<next>\d\d?)[-/.] ?{_YEAR}",
        rf"{_DAY}[-/ ]?{_MONTH}[-/, ]*{_YEAR}",
        rf"{_MONTH}[-/ ]{_DAY}[-/, ]+{_YEAR}",
    )
]

Fields = dict[str, str]


def date_fields(text: str) -> Fields | None:
    """The parts of a cell that has the form of a date."""
    return next((m.groupdict("") for form in FORMS if (m := form.fullmatch(text))), None)


def order_shown(fields: Fields) -> str | None:
    """The order of day and month, if this date allows only one."""
    if "first" not in fields or max(int(fields["first"]), int(fields["next"])) <= len(MONTHS):
        return None
    return DAY_FIRST if int(fields["first"]) > len(MONTHS) else MONTH_FIRST


def seconds(fields: Fields, order: str | None) -> float:
    """Raises a ValueError that says why the date cannot be read."""
    if len(fields["year"]) == 2:
        raise ValueError("leaves the century in doubt. Write years with four digits.")
    if "first" not in fields:
        day, month = fields["day"], fields["month"].lower()
    elif order or int(fields["first"]) == int(fields["next"]):
        day, month = (fields["first"], fields["next"])[:: -1 if order == MONTH_FIRST else 1]
    else:
        raise ValueError(
            "could have the day or the month first. "
            f"Give --dates {DAY_FIRST} or --dates {MONTH_FIRST}, or write dates as 2024-12-31."
        )
    hour, minute, second, hours, minutes = (
        int(fields[part] or 0) for part in ("hour", "minute", "second", "hours", "minutes")
    )
    if fields["half"]:
        hour = hour % 12 + 12 * (fields["half"].lower() == "pm")
    number = MONTHS.index(month) + 1 if month in MONTHS else int(month)
    micro = int(fields["part"][:6].ljust(6, "0"))
    try:
        moment = datetime(int(fields["year"]), number, int(day), hour, minute, second, micro)
    except ValueError:
        how = f" when read {order}. Mend it, or give --dates." if order else ". Mend it."
        raise ValueError(f"is not a date{how}") from None
    ahead = timedelta(hours=hours, minutes=minutes) * (-1 if fields["east"] == "-" else 1)
    return (moment - EPOCH - ahead).total_seconds()
