"""Cloud D-KSVD, equations 2 to 13 of the paper, with rows where the paper has columns."""

import math
from functools import partial

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind, Sum
from dksvd.aggregation.layout import Layout
from dksvd.base.errors import Refusal
from dksvd.base.limits import MAX_SHARED_ATOMS
from dksvd.base.records import Array, Tagged
from dksvd.engine.rows import Rows, batch_limit
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, shared_random
from dksvd.engine.state import Census, State
from dksvd.methods.dictionary import class_dictionaries
from dksvd.methods.dictionary.block_update import Batch, perturb
from dksvd.methods.dictionary.class_dictionaries import WARM_UP_BUDGET, ClassKSVD
from dksvd.methods.dictionary.layouts import atom_layout
from dksvd.methods.dictionary.options import DictionaryMethod
from dksvd.methods.dictionary.weighing import dictionary_grid
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.sparse.dictionary import Dictionary, unit_rows
from dksvd.steps.calibration import calibration_stage

_WARMUP, _ITERATIONS = 10, 50  # as in the paper
# The block update warms up at a fifth of the sparsity, which about halves the final error.
_WARMUP_SPARSITY_DIVISOR = 5
_REGRESSION_BUDGET = 0.1
# Few rows share any one pair of atoms, so each product gets more noise than an atom's values do.
_REGRESSION_NOISE = 0.25


class StackedAtoms(Tagged):
    atoms: Array  # D̂ of eq. 4: (atoms, features + classes), of length one


class CloudDKSVD(DictionaryMethod):
    NAME = "dksvd"

    def stages(self, state: State) -> list[Stage]:
        classifier = state.get(DictionaryClassifier)
        atoms = len(classifier.atoms) if classifier else 0
        if max(atoms, self.atoms or 0) > MAX_SHARED_ATOMS:
            raise Refusal(f"--method dksvd takes at most {MAX_SHARED_ATOMS:,} atoms: lower --atoms")
        divisor = _WARMUP_SPARSITY_DIVISOR if self.schedule == "block" else 1
        warm_up = ClassKSVD(
            self,
            _WARMUP if self.warmup is None else self.warmup,
            sparsity_divisor=class_dictionaries.safe_divisor(self, state, divisor),
        )
        sums = class_dictionaries.sums_per_step(self, atoms)
        return [
            class_dictionaries.start_stage(self, partial(class_dictionaries.paper_shape, self)),
            warm_up.stage(state, WARM_UP_BUDGET),
            Stage("first classifier", self.fit_first_classifier, budget=_REGRESSION_BUDGET),
            Stage("D-KSVD", self.iterate, self._repeats, sums=sums, skip=self._skip),
            calibration_stage(partial(dictionary_grid, self)),
        ]

    def gram_bytes(self, atoms: int, classes: int) -> int:
        """All classes share the atoms, and the first classifier needs five copies in float64."""
        return 40 * atoms

    @property
    def _repeats(self) -> int:
        return _ITERATIONS if self.iterations is None else self.iterations

    def fit_first_classifier(self, site: Site, state: State) -> Summing[State]:
        """Eq. 10 to 12: W = (XᵀX + βI)⁻¹XᵀH, from the federation's sums or the site's own."""
        classifier, (rows, _) = state[DictionaryClassifier], _batch(site, state)
        atoms, scaler = len(classifier.atoms), classifier.extractor
        codes = Dictionary(classifier.atoms).code(rows.extracted(scaler), classifier.sparsity)
        index, value = codes.index[:, 0], codes.value[:, 0].astype(float)
        value *= self.safeguards.clip_factors(np.linalg.norm(value, axis=1), 1)[:, None]
        sums = np.zeros((atoms, atoms + classifier.classes))
        for place in range(index.shape[1]):
            np.add.at(sums, (index[:, place, None], index), value[:, place, None] * value)
        np.add.at(sums, (index, atoms + rows.labels[:, None]), value)

        total = Sum(sums, 0)
        if self.first_classifier == "federated":
            # A line of XᵀX is a sum of its atom's users' codes, which the atoms turn into rows.
            layout = Layout(scaler, lambda summed: summed[:, :atoms] @ classifier.atoms)
            total = yield Contribution(
                Kind.REGRESSION, sums, math.sqrt(2), _REGRESSION_NOISE, layouts=(layout,)
            )
        gram, targets = total.values[:, :atoms], total.values[:, atoms:]
        # The noise has eigenvalues down to −σ√(2K), which the penalty must outweigh.
        penalty = self.beta + 2 * total.noise * math.sqrt(atoms)
        weights = np.linalg.solve((gram + gram.T) / 2 + penalty * np.eye(atoms), targets)
        stacked = unit_rows(np.hstack([classifier.atoms, math.sqrt(self.gamma) * weights]))
        return self._unstack(state, stacked)

    def iterate(self, site: Site, state: State) -> Summing[State]:
        """One K-SVD iteration on the stacked rows Ŷ = [Y, √γ·H] (eq. 4 to 6 and 13)."""
        classifier, (rows, rate) = state[DictionaryClassifier], _batch(site, state)
        scaler, dictionary = classifier.extractor, Dictionary(state[StackedAtoms].atoms)

        def stack(scaled: np.ndarray, labels: np.ndarray) -> np.ndarray:
            one_hot = labels[:, None] == np.arange(classifier.classes)
            both = np.hstack([scaled, np.float32(math.sqrt(self.gamma)) * one_hot])
            # The sensitivity is for rows of length one. This changes neither the atoms nor W.
            return both / np.float32(math.sqrt(1 + self.gamma))

        stacked_rows = site.keep(
            "stacked", rows, lambda: stack(rows.extracted(scaler), rows.labels)
        )
        batch = Batch(
            dictionary,
            stacked_rows,
            dictionary.code(stacked_rows, classifier.sparsity),
            atom_layout("D-KSVD", scaler, dictionary, classifier.sparsity, stack),
            expected_rows=rate * state[Census].counts.sum(),
            passes=self._repeats * rate,
        )
        stacked, loss = yield from class_dictionaries.update_atoms(self, state, batch)
        return self._unstack(state, stacked).charting("D-KSVD residual", loss)

    def _unstack(self, state: State, stacked: np.ndarray) -> State:
        """Eq. 7 and 8: split D̂, and scale both parts so that the atoms have length one."""
        classifier = state[DictionaryClassifier]
        atoms, weights = np.hsplit(stacked, [classifier.extractor.width])
        lengths = np.maximum(np.linalg.norm(atoms, axis=1, keepdims=True), np.float32(1e-6))
        classifier = classifier.replace(
            atoms=atoms / lengths,
            weights=weights / (lengths * np.float32(math.sqrt(self.gamma))),
            absolute=self.decision == "absolute",
        )
        return state.having(classifier, StackedAtoms(atoms=stacked))

    def _skip(self, state: State) -> State:
        return self._unstack(state, perturb(state[StackedAtoms].atoms, shared_random(self, state)))


def _batch(site: Site, state: State) -> tuple[Rows, float]:
    """All training rows, as in the paper, up to the most that a step should hold; and the rate."""
    classifier = state[DictionaryClassifier]
    rate = min(1.0, batch_limit(classifier.extractor.width) / state[Census].training.sum())
    rates = np.where(classifier.sizes > 0, rate, 0)
    return site.rows(state, "train").sample(rates, state.step), rate
