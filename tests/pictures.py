"""Images and notes that tests make for themselves, and a network that needs no torch."""

import zlib

import numpy as np
import pandas as pd
from PIL import Image

from tests.samples import stripes

WIDTH = 64
TOPICS = {
    "heart": "chest pain pulse pressure palpitations",
    "lung": "cough breath wheeze sputum asthma",
    "skin": "rash itch mole blister eczema",
}


def write_images(folder, count=60, seed=0):
    """A folder of class folders, with images of several sizes and formats. Returns its table."""
    x, y = stripes(count, (16, 16, 1), seed)
    paths = [f"kind{y[n]}/secret{n}.{('png', 'jpg', 'tif')[n % 3]}" for n in range(count)]
    for n, path in enumerate(paths):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(np.clip(128 + 80 * x[n, ..., 0], 0, 255).astype(np.uint8))
        image.resize((20 + n % 7, 24 + n % 5)).save(folder / path)
    return pd.DataFrame({"scan": paths, "kind": [f"kind{label}" for label in y]})


def notes(rows=300, seed=0):
    """The note tells the topic. Whether a case is urgent takes both the note and the age."""
    random = np.random.default_rng(seed)
    topic, age = random.choice([*TOPICS], rows), random.integers(20, 90, rows)
    words = [random.choice(TOPICS[own].split(), 4) for own in topic]
    return pd.DataFrame(
        {
            "note": [f"{' '.join(own)}, since day{random.integers(999)}" for own in words],
            "age": age,
            "sex": random.choice(["female", "male"], rows),
            "topic": topic,
            "urgent": np.where((topic == "heart") | (age > 70), "soon", "routine"),
        }
    )


def write_weights(folder, content=b"weights"):
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(content)
    return folder


class WordCounter:
    """Stands in for a pretrained network. `before_batch` is called with each batch's size."""

    before_batch = staticmethod(lambda size: None)

    def __init__(self, weights):
        pass

    def prepare(self, text):
        places = [zlib.crc32(word.strip(",").encode()) % WIDTH for word in text.split()]
        return {"counts": np.bincount(places, minlength=WIDTH)}, 10

    def run(self, batch):
        self.before_batch(len(batch["counts"]))
        return batch["counts"] / np.linalg.norm(batch["counts"], axis=1, keepdims=True)
