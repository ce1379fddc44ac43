"""Which spellings are one class or category, and which are different codes."""

from collections import defaultdict
from collections.abc import Iterable

from dksvd.data.table import TRUTH, is_number, value_key

_MIN_WORD_LETTERS = 3  # shorter values, such as the genotypes AA, Aa and aa, are codes


def tidy(value: str) -> str:
    """A value's spelling. Spacing never tells two values apart."""
    return " ".join(value.replace("\0", " ").split())


def told_apart(spellings: Iterable[str]) -> set[str]:
    """The keys that one site spells in several ways, where that is no slip of the shift key."""
    by_key = defaultdict(set)
    for spelling in spellings:
        by_key[value_key(spelling)].add(spelling)
    return {key for key, own in by_key.items() if len(own) > 1 and not _is_one_word(key, own)}


def _is_one_word(key: str, spellings: set[str]) -> bool:
    letters = sum(map(str.isalpha, key))
    is_word = letters >= _MIN_WORD_LETTERS or (letters > 1 and key in TRUTH)
    return is_word and all(
        s in (s.lower(), s.upper(), s.title(), s.capitalize()) for s in spellings
    )


def merged(spellings: Iterable[str], apart: set[str]) -> tuple[str, ...]:
    """One spelling of each value, in an order that no site's file decides: 2 before 10."""

    def order(name: str) -> tuple[bool, float, str, bool, str]:
        number = is_number(key := value_key(name))
        return not number, float(key) if number else 0, key, name.isupper(), name

    first: dict[tuple[str, str], str] = {}
    for name in sorted(spellings, key=order):
        first.setdefault((key := value_key(name), name if key in apart else ""), name)
    return tuple(first.values())
