"""Image files, in class folders or named by a table. They are resized, so no network is needed."""

import json
import os
import subprocess

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image, ImageFile

import coordinator
from benchmarks.daemons import COMMAND, ProcessFederation
from dksvd import DksvdError, load_model
from dksvd.encoders import images
from dksvd.files.tables import Reading, read_table
from dksvd_cli.main import main
from tests.pictures import write_images

SMALL = Reading(image_size=8)
RAMP = (np.arange(64).reshape(8, 8) * 4).astype(np.uint8)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


def pixels(path, reading=SMALL):
    return read_table(path, reading).numbers.reshape(-1, 8, 8, 3)


def sideways(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(RAMP)).save(path, exif=exif, quality=100)


WRITERS = {
    "grey.png": Image.fromarray(RAMP).save,
    "colour.TIFF": Image.fromarray(RAMP).convert("RGB").save,
    "palette.png": Image.fromarray(RAMP).convert("P").save,
    "opaque.png": Image.fromarray(RAMP).convert("RGBA").save,
    "print.tif": Image.fromarray(RAMP).convert("CMYK").save,
    "sixteen bits.png": Image.fromarray(RAMP * np.uint16(257)).save,
    "sixteen bits.tif": Image.fromarray(RAMP * np.uint16(257)).save,
    "twelve bits.tif": Image.fromarray(RAMP * np.uint16(16)).save,
    "sideways.jpg": sideways,
    "sideways.png": sideways,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_of_one_picture_gives_its_pixels(name):
    WRITERS[name](name)
    assert np.abs(pixels(name) - RAMP[..., None]).max() <= 1


def test_what_is_transparent_is_white():
    Image.new("RGBA", (30, 9), (255, 0, 0, 0)).save("clear.png")
    assert (pixels("clear.png") == 255).all()


def test_folders_are_classes_and_hidden_files_are_skipped(tmp_path):
    listed = write_images(tmp_path / "all", 9)
    for name in ".DS_Store", "kind0/._a.png", "kind0/Thumbs.db", "README", ".cache/b.png":
        (path := tmp_path / "all" / name).parent.mkdir(exist_ok=True)
        path.write_text("no image")
    (tmp_path / "all/kind1/again").symlink_to(tmp_path / "all")
    table = read_table("all", SMALL)
    labels = table.texts["y"]
    assert [labels.values[code] for code in labels.codes] == sorted(listed["kind"])
    assert "secret" not in repr([table.texts, dict(table.written), table.order])


def test_a_folder_above_the_classes_is_refused(tmp_path):
    for part in "train", "test":
        write_images(tmp_path / "all" / part, 9)
    with pytest.raises(DksvdError, match="unclear which folders are the classes"):
        read_table("all")


def test_all_unreadable_images_are_named_at_once(tmp_path):
    folder = tmp_path / "all"
    write_images(folder, 9)
    (folder / "kind0/cut.png").write_bytes((folder / "kind0/secret0.png").read_bytes()[:200])
    (folder / "kind1/IM0001").write_bytes(b"DICM")
    os.mkfifo(folder / "kind2/pipe.png")
    with pytest.raises(DksvdError, match=r"kind0/cut\.png.*kind1/IM0001.*kind2/pipe\.png"):
        read_table(folder)


def test_an_oversized_image_is_refused_before_it_is_decoded(monkeypatch):
    Image.new("1", (images.MAX_PIXELS // 1024, 1025)).save("huge.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(DksvdError, match=r"huge\.png: it has over"):
        read_table("huge.png")


def test_an_image_is_read_again_only_if_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("dksvd.encoders.cache._SETTLED_SECONDS", -1)
    reading = Reading(image_size=8, cache=tmp_path / "cache")
    Image.fromarray(RAMP).save("a.png")
    first = pixels("a.png", reading)
    with monkeypatch.context() as patch:
        patch.setattr(images, "header", lambda _: pytest.fail("it was read"))
        assert np.array_equal(pixels("a.png", reading), first)
    Image.new("L", (9, 9), 7).save("a.png")
    assert (pixels("a.png", reading) == 7).all()


def test_a_table_of_paths_trains_a_model_that_takes_images_in_any_form(tmp_path, capsys):
    listed, new = write_images(tmp_path / "all", 150), write_images(tmp_path / "new", 30, seed=1)
    on_windows = listed.assign(scan=listed["scan"].str.replace("/", "\\"), patient=range(150))
    on_windows.to_csv("all/index.csv", index=False)
    words = ["all/index.csv", "--image=scan", "--label=kind", "--group=patient", "--image-size=16"]
    assert main(["fit", *words, "--out=m", "--missing=128"]) == 0
    assert main(["predict", "m", "new", "--out=p.csv"]) == 0
    written = pd.read_csv("p.csv").set_index("image").loc[new["scan"]]
    assert (written["prediction"].to_numpy() == new["kind"]).mean() > 0.85

    model, paths = load_model("m"), [tmp_path / "new" / path for path in new["scan"]]
    pictures = [Image.open(path).copy() for path in paths]
    for x in paths, pictures, list(map(np.asarray, pictures)), pd.DataFrame({"scan": paths}):
        assert np.allclose(model.predict_proba(x), written.iloc[:, 1:], atol=1e-4)
    assert b"secret" not in (tmp_path / "m").read_bytes()

    listed.assign(age=np.arange(150) % 9).to_csv("all/index.csv", index=False)
    assert main(["fit", *words[:3], "--out=m"]) == 1
    assert "only with --encoder" in capsys.readouterr().err


def test_simulate_takes_folders_in_python(tmp_path):
    for seed, name in enumerate("abc"):
        listed = write_images(tmp_path / name, 60, seed)
    model = coordinator.simulate(["a", "b"], image_size=16)
    assert (model.predict("c") == sorted(listed["kind"])).mean() > 0.8


class ImageFederation(ProcessFederation):
    def start(self, site):
        serve = ["serve", self.root / site, "--data", self.tables[site], "--image-size=8"]
        with (self.root / f"{site}.log").open("a") as log:
            self.running[site] = subprocess.Popen([*COMMAND, *serve, "--no-compare"], stderr=log)


def test_a_daemon_names_a_bad_image_only_to_its_owner(tmp_path, capsys):
    write_images(tmp_path / "scans", 30)
    check = ["check", "sites/coordinator", "--json"]
    with ImageFederation(tmp_path / "sites", {"a": "scans"}, least_sites=1) as federation:
        assert main(check) == 0
        (tmp_path / "scans/kind0/secret0.png").write_text("damaged")
        assert main(check) == 1
    ready, refused = map(json.loads, capsys.readouterr().out.splitlines())
    assert ready["columns"] == {"image": "images resized to 8×8"}
    assert "cannot read its data" in str(refused) and "secret" not in str(refused)
    assert "secret0.png" in (federation.root / "a.log").read_text()
    assert any((federation.root / "a/features").glob("*.sqlite"))
