"""Secret random numbers: AES-256 in counter mode."""

import hashlib
import hmac

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

_ZEROS = memoryview(bytes(1 << 16))


class SecretStream:
    """A key's stream. It only goes forward, so no part of it is handed out twice."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def fill(self, out: np.ndarray) -> np.ndarray:
        target = out.reshape(-1).view(np.uint8).data
        for start in range(0, len(target), len(_ZEROS)):
            part = target[start : start + len(_ZEROS)]
            self._cipher.update_into(_ZEROS[: len(part)], part)
        return out


def content_key(secret: bytes, context: str, values: np.ndarray) -> bytes:
    """Equal for a retry of the same content, whose noise must repeat, and unrelated otherwise."""
    content = hashlib.sha256(np.ascontiguousarray(values).data).digest()
    return hmac.digest(secret, context.encode() + content, "sha256")


def secret_normals(key: bytes, count: int, real: type[np.floating] = np.float32) -> np.ndarray:
    """Standard normal values, by Box and Muller. NumPy's own generators can be predicted."""
    size = np.dtype(real).itemsize
    words = SecretStream(key).fill(np.empty(count + count % 2, f"u{size}"))
    radius, angle = normals = words.astype(real).reshape(2, -1)
    radius += 0.5
    radius *= 256.0**-size
    length = np.sqrt(-2 * np.log(radius))
    angle *= 2 * np.pi * 256.0**-size
    np.cos(angle, out=radius)
    np.sin(angle, out=angle)
    normals *= length
    return normals.ravel()[:count]
