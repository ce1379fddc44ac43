"""The identity of an encoder, which sites compare and a model records."""

from typing import Literal

from pydantic import Field

from dksvd.base.limits import MAX_FEATURES
from dksvd.base.records import Record

HUB_NAME = r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?"
MAX_SIDE = 128  # the largest power of two at which a colour image is within MAX_FEATURES
CHANNELS = 3  # of a resized image. A grey one gets three too, so that all sites have one shape.


class Encoder(Record):
    """What turned one column of text or images into features. It holds no path.

    Without a hash there is no network, and the features are the pixels of the resized image.
    """

    kind: Literal["text", "image"]
    column: str
    width: int = Field(ge=1, le=MAX_FEATURES)
    sha256: str = Field(default="", pattern=r"^([0-9a-f]{64})?$")  # of weights and preprocessing
    # Both are empty for a network that was loaded from a folder.
    name: str = Field(default="", pattern=f"^({HUB_NAME})?$")
    revision: str = Field(default="", pattern=r"^([0-9a-f]{40})?$")

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the number columns that it makes, which come after all others."""
        return tuple(f"{self.kind}[{place + 1}]" for place in range(self.width))

    @property
    def side(self) -> int:
        """Of the resized images, if there is no network."""
        return round((self.width / CHANNELS) ** 0.5)

    @property
    def essentials(self) -> tuple[object, ...]:
        """What all sites must share. It does not matter where each got the network from."""
        return self.kind, self.sha256, self.width, self.column.casefold()

    def __str__(self) -> str:
        if not self.sha256:
            return f"images resized to {self.side}×{self.side}"
        name = f"{self.name}@{self.revision}" if self.name else "an encoder from a folder"
        return f"{name} (hash {self.sha256[:12]})"
