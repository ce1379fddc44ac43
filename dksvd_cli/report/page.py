"""The whole page, and its parts that are only words."""

from collections.abc import Iterable
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from dksvd.model import Model
from dksvd.privacy.releases import LEAST_ROWS
from dksvd_cli.report.atoms import atoms_section
from dksvd_cli.report.curves import curves_section
from dksvd_cli.report.federation import federation_section
from dksvd_cli.report.markup import aside, counted, folded, section, table, tag
from dksvd_cli.report.scores import scores_section

_NO_NETWORK_NO_SCRIPT = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def render(model: Model, name: str) -> str:
    style = Element("style")
    style.text = files(__package__).joinpath("style.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_NO_NETWORK_NO_SCRIPT),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name}: model report"),
        style,
    )
    body = tag(
        "body",
        tag(
            "header", aside("cloud-dksvd model report"), tag("h1", name), tag("p", _summary(model))
        ),
        scores_section(model),
        section("Notes", _listed(model.notes)) if model.notes else None,
        curves_section(model),
        atoms_section(model),
        federation_section(model.job, model.run) if model.run else None,
        _protection(model),
        _settings(model),
    )
    return "<!doctype html>\n" + tostring(
        tag("html", head, body, lang="en"), "unicode", method="html"
    )


def _listed(items: Iterable[str]) -> Element:
    return tag("ul", *(tag("li", item) for item in items))


def _sites(model: Model) -> int:
    return len(model.run.sites) if model.run else 1


def _summary(model: Model) -> str:
    classes, classifier = model.encoding.classes, model.classifier
    what = f"A classifier of {len(classes):,} classes" if classes else "A dictionary without labels"
    about = "about " if model.census.noise else ""
    where = f"at {_sites(model):,} sites" if _sites(model) > 1 else "on one machine"
    return (
        f"{what}, from {about}{counted(model.census.counts.sum(), 'row')} {where}. "
        f"Method {model.job.method}, with {counted(len(classifier.atoms), 'atom')} and sparsity "
        f"{classifier.sparsity}."
    )


def _protection(model: Model) -> Element:
    sites, privacy = _sites(model), model.privacy
    if not model.job.protected:
        seen = "Each site's neighbours saw its vectors, which can show single rows. " * (sites > 1)
        words = (
            f" {seen}No noise was added, and an atom may resemble a row: guard the model as data."
        )
        return section("Protection", tag("p", tag("b", "None."), words, class_="notice"))
    measures = [
        "Clipping and noise: each row's share of a sum was bounded, and secret noise was added.",
        f"Support: no name, class mean or atom was summed for fewer than about {LEAST_ROWS} rows.",
    ]
    if sites > 1:
        measures.insert(0, "Masks: what a daemon sends is hidden by masks that cancel in the sum.")
    if sites == 2:
        measures.append("With two sites, each can work out the other's blurred contribution.")
    level, words = "Default.", " It is no formal guarantee; --epsilon gives one."
    if privacy:
        level = "Differential privacy."
        words = (
            f" ε = {privacy.epsilon:g} and δ = {privacy.delta:g} for each row, over the whole run"
        )
        if sites > 1:
            words += (
                f", even to someone who knows the noise of {counted(privacy.colluders, 'site')}"
            )
        words += "."
    return section("Protection", tag("p", tag("b", level), words), _listed(measures))


def _settings(model: Model) -> Element:
    given = model.job.model_dump(exclude_defaults=True)
    options = [["--" + name.replace("_", "-"), _worded(value)] for name, value in given.items()]
    counts = zip(model.census.counts, model.classifier.sizes, strict=True)
    classes = [
        [name, f"{rows:,.0f}", f"{atoms:,}"]
        for name, (rows, atoms) in zip(model.encoding.classes, counts, strict=False)
    ]
    return section(
        "Settings",
        table([], options, "settings") if options else None,
        aside("Options that are not listed had their defaults."),
        folded("Rows and atoms of each class", table(["class", "rows", "atoms"], classes))
        if classes
        else None,
        aside(f"Fingerprint of the learned numbers: {model.fingerprint}"),
    )


def _worded(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, tuple):
        return ("; " if isinstance(value[0], tuple) else ", ").join(map(_worded, value))
    return str(value)
