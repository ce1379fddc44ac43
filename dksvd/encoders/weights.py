"""Finding a pretrained network's files, in a folder or on the model hub, and hashing them."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dksvd.base.errors import DksvdError
from dksvd.base.storage import write_atomically
from dksvd.data.encoder import HUB_NAME, Encoder
from dksvd.encoders.cache import default_folder

NEEDS_EXTRA = "A pretrained encoder needs an extra: pip install 'cloud-dksvd[encoders]'"
FILES = (
    *("config.json", "model.safetensors", "model-*.safetensors", "model.safetensors.index.json"),
    *("preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "*.model"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    "1_Pooling/config.json",
)
"""All that is downloaded, hashed and loaded. None of these holds code or a pickle."""


@dataclass(frozen=True)
class Weights:
    folder: Path
    name: str = ""  # on the hub
    revision: str = ""

    def __post_init__(self) -> None:
        if "config.json" not in self.files or not any(".safetensors" in f for f in self.files):
            raise DksvdError(
                f"The encoder {self} needs config.json and model.safetensors. "
                "Weights in other formats can run code, so they are not loaded."
            )

    def __str__(self) -> str:
        return self.name or str(self.folder)

    @cached_property
    def files(self) -> list[str]:
        found = (path for pattern in FILES for path in self.folder.glob(pattern))
        return sorted(path.relative_to(self.folder).as_posix() for path in found if path.is_file())

    @cached_property
    def sha256(self) -> str:
        """The same for a download and for a copy of it in any folder."""
        total = hashlib.sha256()
        for name in self.files:
            with (self.folder / name).open("rb") as file:
                total.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
        return total.hexdigest()


def chosen_weights(choice: str, cache: Path | None, expected: Encoder | None = None) -> Weights:
    """What the owner gave as --encoder: a folder, NAME or NAME@REVISION. It may download."""
    if (folder := Path(choice).expanduser()).is_dir():
        found = Weights(folder)
        if cache:  # A model holds no path, so prediction on this machine looks the hash up.
            write_atomically(cache / f"{found.sha256}.folder", os.fsencode(folder.resolve()))
        return found
    if expected and choice == expected.name:
        choice += f"@{expected.revision}"
    name, _, revision = choice.partition("@")
    if not re.fullmatch(HUB_NAME, name):
        raise DksvdError(f"--encoder {choice} is neither a folder nor the name of a model.")
    # A name keeps the revision that it first had here, so that a later upload changes no feature.
    pin = cache / f"{choice.replace('/', '--')}.revision" if cache else None
    if pin and pin.exists():
        revision = pin.read_text().strip()
        with suppress(DksvdError):
            return _snapshot(name, revision, download=False)
    found = _snapshot(name, revision, download=True)
    if pin:
        write_atomically(pin, found.revision)
    return found


def recorded_weights(encoder: Encoder, cache: Path | None) -> Weights:
    """What a model file names. Anyone may have written it, so it never causes a download."""
    with suppress(OSError, DksvdError):
        noted = ((cache or default_folder()) / f"{encoder.sha256}.folder").read_bytes()
        if (found := Weights(Path(os.fsdecode(noted)))).sha256 == encoder.sha256:
            return found
    if encoder.name and encoder.revision:
        with suppress(_Unavailable):
            return _snapshot(encoder.name, encoder.revision, download=False)
    fix = f"--encoder {encoder.name} to download it" if encoder.name else "--encoder FOLDER"
    raise DksvdError(f"The model needs {encoder}, which was not found here: give {fix}.")


class _Unavailable(DksvdError):
    pass


def _snapshot(name: str, revision: str, download: bool) -> Weights:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise DksvdError(NEEDS_EXTRA) from None
    try:
        folder = snapshot_download(
            name, revision=revision or None, allow_patterns=[*FILES], local_files_only=not download
        )
    except Exception as error:  # The client raises those of its HTTP library too.
        cause = str(error).strip().partition("\n")[0]
        raise _Unavailable(
            f"There is no folder {name}, and no model of that name could be downloaded ({cause}). "
            "Check the name, or copy the model here and give its folder."
        ) from None
    return Weights(Path(folder), name, Path(folder).name)
