"""Real pretrained networks on a few inputs. .ci/encoders runs this."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from sentence_transformers import SentenceTransformer

from dksvd import DksvdError, load_model
from dksvd.encoders.weights import chosen_weights
from dksvd.files.raw_inputs import as_encoded_table
from dksvd.files.reading import Reading
from dksvd_cli.main import main

MINILM, DINO = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
COMPLAINTS = {
    "heart": ["chest pain", "palpitations", "a racing pulse", "high blood pressure"],
    "skin": ["an itchy rash", "a new mole", "blisters on the hands", "dry, flaking skin"],
}
TEXTS = ["Chest pain since Monday.", "naïve café, 咳", "a long note " * 400, "Ok"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def features(items, encoder):
    return as_encoded_table(items, None, Reading(encoder=encoder)).numbers


def shape(kind, size):
    image = Image.new("RGB", (size + 40, size + 60), "white")
    getattr(ImageDraw.Draw(image), kind)((20, 20, size, size), fill=(size, 40, 200 - size))
    return image


def altered_copy(folder, **settings):
    shutil.copytree(chosen_weights(MINILM, None).folder, folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


def test_text_has_the_library_s_features_whatever_its_company():
    ours = features(TEXTS, MINILM)
    assert np.allclose(ours, SentenceTransformer(MINILM).encode(TEXTS), atol=1e-4)
    assert np.array_equal(features(TEXTS[:1], MINILM), ours[:1])


def test_images_have_the_library_s_features():
    images = [shape("ellipse", 50), shape("rectangle", 120), shape("ellipse", 190)]
    inputs = transformers.AutoImageProcessor.from_pretrained(DINO)(images, return_tensors="pt")
    with torch.inference_mode():
        theirs = transformers.AutoModel.from_pretrained(DINO)(**inputs).pooler_output
    assert np.allclose(features(images, DINO), torch.nn.functional.normalize(theirs), atol=1e-4)
    with pytest.raises(DksvdError, match="does not read text"):
        features(TEXTS, DINO)


def test_a_model_of_notes_understands_new_words(tmp_path):
    with (tmp_path / "notes.csv").open("w") as file:
        csv.writer(file).writerows(
            [("note", "clinic")]
            + [
                (f"Has had {complaint} for {days} days", clinic)
                for clinic, complaints in COMPLAINTS.items()
                for complaint in complaints
                for days in range(2, 8)
            ]
        )
    words = ["notes.csv", "--text=note", "--label=clinic", "--method=logistic"]
    assert main(["fit", *words, f"--encoder={MINILM}", "--out=m"]) == 0
    model = load_model("m")
    assert [*model.predict(["eczema and acne", "cardiac arrhythmia"])] == ["skin", "heart"]
    encoder = model.encoding.columns.encoder
    assert (encoder.name, len(encoder.revision)) == (MINILM, 40)
    shutil.copytree(chosen_weights(MINILM, None).folder, "copy")
    assert [*load_model("m", "copy").predict(["eczema and acne"])] == ["skin"]


def test_a_model_of_a_folder_predicts_new_images(tmp_path):
    for folder, sizes in ("all", range(60, 180, 20)), ("new", [130]):
        for kind in "ellipse", "rectangle":
            (tmp_path / folder / kind).mkdir(parents=True)
            for size in sizes:
                shape(kind, size).save(f"{folder}/{kind}/{size}.png")
    assert main(["fit", "all", f"--encoder={DINO}", "--method=logistic", "--out=m"]) == 0
    assert main(["predict", "m", "new", "--out=p.csv"]) == 0
    lines = csv.DictReader((tmp_path / "p.csv").read_text("utf-8-sig").splitlines())
    assert [line["prediction"] for line in lines] == ["ellipse", "rectangle"]


def test_a_network_s_own_code_is_never_run(tmp_path):
    own = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    folder = altered_copy(tmp_path / "net", model_type="own", auto_map=own)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(DksvdError, match="code of its own"):
        features(TEXTS, folder)
    assert not (tmp_path / "ran").exists()


def test_a_network_cannot_choose_its_kernels_or_other_weights(tmp_path):
    absent = str(tmp_path / "absent")
    keys = "attn_implementation", "_attn_implementation_internal", "transformers_weights"
    folder = altered_copy(tmp_path / "net", **dict.fromkeys(keys, absent))
    assert np.array_equal(features(TEXTS[:1], folder), features(TEXTS[:1], MINILM))
    folder = altered_copy(tmp_path / "deeper", num_hidden_layers=7)
    with pytest.raises(DksvdError, match="its weights lack"):
        features(TEXTS, folder)
