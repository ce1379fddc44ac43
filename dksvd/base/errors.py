"""The errors that users are meant to read."""

from collections.abc import Sequence

_MAX_QUOTED = 20


class DksvdError(ValueError):
    """A fault with a cause that the user can act on. The text may quote local data."""


class Refusal(DksvdError):
    """An error whose text holds no data value. No other text may be sent to a peer."""


def quoted(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(map(repr, names[:_MAX_QUOTED])) + ", …" * (len(names) > _MAX_QUOTED)
