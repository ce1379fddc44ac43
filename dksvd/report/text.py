"""Names and numbers, as they are shown to people."""


def printable(text: str) -> str:
    """Names come from files. Their control characters must not steer a terminal or a page."""
    return "".join(c if c.isprintable() else " " for c in text)


def shortened(text: str, length: int) -> str:
    """The middle is cut, since names often differ only at their ends."""
    end = (length - 1) // 2
    if len(text) <= length:
        return text
    return f"{text[: length - 1 - end]}…{text[len(text) - end :]}"


def counted(count: float, thing: str) -> str:
    return f"{count:,.0f} {thing}{'' if count == 1 else 's'}"
