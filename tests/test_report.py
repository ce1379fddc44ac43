import base64
import io
import json
import re
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dksvd.files.frames import as_table
from dksvd.methods import make_job
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.models.explanation import Effect, Explanation, OddsRatio
from dksvd.pipeline.run_record import RunRecord
from dksvd.pipeline.topology import build_graph, make_plan
from dksvd.report.page import render
from dksvd.simulation.federation import fit, simulate
from dksvd_cli.main import main
from tests.samples import QUICK, blobs, digits, split

ORDER = ["How well it predicts", "Sites", "Protection", "Columns", "Learning curves", "Federation"]
MARKUP = ["<b>bold</b>", 'a "quote" & more', "</svg><i>$x^2$ 年齢"]


class Page(HTMLParser):
    def __init__(self, model, name="model"):
        super().__init__()
        self.tags, self.texts, self.open = [], [], None
        self.feed(render(model, name))
        self.text = " ".join(text for _, text in self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.open = tag

    def handle_data(self, data):
        if words := data.split():
            self.texts.append((self.open, " ".join(words)))

    def said_in(self, tag):
        return [text for where, text in self.texts if where == tag]

    def found(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]

    def lines(self, colour):
        return [p["d"] for p in self.found("path") if f"stroke: {colour}" in p.get("style", "")]

    def pictures(self):
        files = (base64.b64decode(img["src"].split(",")[1]) for img in self.found("img"))
        return [np.asarray(Image.open(io.BytesIO(file)), float) for file in files]


def fitted(x, y, **settings):
    return fit(as_table(x, y), make_job(**QUICK | {"protection": "none"} | settings))


def federated(x, y, sites=3, **settings):
    return simulate(split(x, y, sites), **QUICK | settings)


@pytest.fixture(scope="module")
def model():
    return federated(*blobs(), sites=4, topology="ring")


def test_the_page_shows_the_run(model):
    page = Page(model)
    assert [h for h in page.said_in("h2") if h in ORDER] == ORDER
    assert f"{model.evaluation.accuracy:.1%}" in page.said_in("b")
    counts = [cell for cell in page.said_in("td") if cell.isdecimal()]
    assert counts[:9] == [str(n) for row in model.evaluation.confusion for n in row]
    assert set(model.notes) - set(model.encoding.column_lines()) <= set(page.said_in("li"))
    points = [len(re.findall("[ML]", path)) for path in page.lines("#005aa0; stroke-width")]
    assert points[-len(model.curves) :] == [len(curve) for curve in model.curves.values()]
    assert (len(page.lines("#ccd3db")), len(page.lines("#3d8bc9"))) == (4, 3)  # the ring, its tree
    assert f"{model.run.rounds:,} exchanges" in page.text
    assert f"{model.run.phase_bytes['consensus'] / 1e6:.1f} MB" in page.text


def test_the_page_needs_no_network_and_no_script(model):
    page = Page(model)
    addresses = [a[key] for _, a in page.tags for key in ("src", "href", "xlink:href") if key in a]
    assert addresses and all(address.startswith(("data:image/png", "#")) for address in addresses)
    assert not page.found("script") and not page.found("link")
    assert "url(" not in page.text and "@import" not in page.text


@pytest.mark.filterwarnings("error")
def test_names_stay_text():
    x, y = blobs(features=3)

    def page(names):
        frame = pd.DataFrame(x, columns=names).assign(kind=np.array(names)[y])
        model = fitted(frame, np.array(names)[y], sparsity=2, classes=names)
        run = RunRecord(sites=names, edges=[names[:2]], dropped={names[2]: 7})
        odds = dict.fromkeys(names, (0, 1, 2))
        effects = [Effect(column=name, categories=names, log_odds=odds) for name in names]
        ratios = [OddsRatio(column=name, term=name, ratio=2, interval=(1, 3)) for name in names]
        told = Explanation(
            importance=dict.fromkeys(names, 0.1), effects=effects, odds_ratios=ratios
        )
        return Page(model.replace(run=run, notes=tuple(names), explanation=told), names[0])

    marked, plain = page(MARKUP), page(["a", "b", "c"])
    assert {tag for tag, _ in marked.tags} == {tag for tag, _ in plain.tags}
    assert len(marked.found("b")) == len(plain.found("b"))
    for place in "th", "li", "text", "title":
        assert set(MARKUP) <= set(marked.said_in(place))
    assert f"{MARKUP[2]} dropped out at step 7." in marked.said_in("p")


def test_an_unknown_odds_ratio_is_explained_and_one_column_is_not_ranked(model):
    def text(ratio, interval, columns):
        ratios = [OddsRatio(column="a", term="per unit", ratio=ratio, interval=interval)]
        told = Explanation(importance=dict.fromkeys(columns, 0.1), odds_ratios=ratios)
        return Page(model.replace(explanation=told)).text

    known, unknown = text(2, (1, 3), "ab"), text(None, None, "a")
    assert "repeats other columns" in unknown and "repeats other columns" not in known
    assert "Importance" in known and "Importance" not in unknown


def test_control_characters_and_bytes_that_are_not_unicode_become_spaces(model):
    run = RunRecord(sites=["a\x00b", "c\nd"])
    page = Page(model.replace(run=run), "caf\udce9.dksvd")
    assert page.said_in("h1")[0] == "caf .dksvd" and {"a b", "c d"} <= set(page.said_in("text"))


def test_the_users_matplotlib_settings_change_nothing(model):
    expected = render(model, "model")
    with matplotlib.rc_context({"text.usetex": True, "svg.image_inline": False}):
        assert render(model, "model") == expected
        assert matplotlib.rcParams["text.usetex"]


def test_a_model_from_one_file_has_no_federation():
    page = Page(fitted(*blobs(), test_share=0))
    assert "Federation" not in page.said_in("h2")
    assert "no test rows" in page.text and "No noise was added" in page.text


def test_a_dictionary_without_labels_has_no_test_figures():
    page = Page(fitted(blobs()[0], None, method="ksvd"))
    assert "How well it predicts" not in page.said_in("h2")
    assert "without labels" in page.text and page.found("image")


def test_protection_is_stated_as_it_was(model):
    assert "no formal guarantee" in Page(model).text
    assert "ε = 8 and δ = 1e-06" in Page(federated(*blobs(3000), epsilon=8)).text
    exposed = Page(federated(*blobs(), protection="none", consensus="gossip", gossip_rounds=2))
    assert "can show single rows" in exposed.text and "models differ" in exposed.text
    assert "masks" not in exposed.text


@pytest.mark.parametrize("shape", [(64,), (8, 8)])
def test_atoms_of_images_are_pictures(shape):
    x, y = digits()
    model = fitted(x.reshape(-1, *shape), y, features="raw", scaling="none")
    pictures = Page(model).pictures()
    assert len(pictures) == 30
    for picture, atom in zip(
        pictures, model.ensemble.member(DictionaryClassifier).atoms, strict=True
    ):
        blueness = picture[..., 2] - picture[..., 0]
        assert abs(np.corrcoef(blueness.ravel(), atom)[0, 1]) > 0.98


def test_a_signal_of_64_columns_is_not_taken_for_images_and_a_table_shows_no_atoms(model):
    page = Page(fitted(*blobs(features=64)))
    assert not page.found("img") and "Of 64 columns" in page.text
    assert "Atoms" not in Page(model).said_in("h2")


@pytest.mark.parametrize("channels", [1, 3])
def test_atoms_of_image_features_are_pictured_as_their_class(channels):
    random = np.random.default_rng(0)
    y = random.integers(2, size=300)
    bars = np.zeros((2, 12, 12))
    bars[0, 4:8, :] = bars[1, :, 4:8] = 1
    x = bars[y, :, :, None] + 0.1 * random.standard_normal((300, 12, 12, channels))
    model = fitted(x, y, atoms=2, sparsity=1)
    pictures = Page(model).pictures()
    assert len(pictures) == 2 + len(model.extractor.atoms)
    for label, picture in enumerate(pictures[:2]):
        light = picture.sum(axis=2) if channels == 3 else picture[..., 2] - picture[..., 0]
        likeness = [np.corrcoef(light.ravel(), bar.ravel())[0, 1] for bar in bars]
        assert likeness[label] > likeness[1 - label] + 0.2


def test_100_classes_and_200_sites_make_a_small_page():
    model = fitted(*blobs(2000, 4, 100), method="ksvd", atoms=100, sparsity=1, iterations=1)
    plan = make_plan(build_graph([f"site{n}" for n in range(200)], model.job), model.job)
    model = model.replace(run=RunRecord(sites=plan.sites, edges=plan.edges, tree=plan.parents))
    page = Page(model)
    assert page.pictures()[0].shape == (100, 100, 3) and "Commonest errors" in page.text
    assert "200 sites and 19,900 links" in page.text and set(plan.sites) <= {*page.said_in("title")}
    assert len(render(model, "model")) < 200_000


def test_the_command_writes_the_page_and_spares_the_model(model, tmp_path, capsys):
    path, out = tmp_path / "blobs.dksvd", tmp_path / "blobs.html"
    model.save(path)
    assert main(["report", str(path), "--out", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"report": str(out)}
    assert out.read_text("utf-8") == render(model, "blobs.dksvd")
    assert main(["report", str(path), "--out", str(path)]) == 1
    assert main(["report", str(out), "--out", str(tmp_path / "other.html")]) == 1
    assert "also an input" in capsys.readouterr().err and path.read_bytes() == model.to_bytes()
