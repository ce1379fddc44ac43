"""The errors that users are meant to read."""


class DksvdError(ValueError):
    """A fault with a cause that the user can act on. The text may quote local data."""


class Refusal(DksvdError):
    """An error whose text holds no data value. No other text may be sent to a peer."""
