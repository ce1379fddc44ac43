"""K-SVD for each class, and then the dictionaries are trained against each other.

This file sizes the run from the federation's counts and moments. The learning is in
discriminative.py. The defaults were chosen on validation rows; docs/methods.md says on which.
"""

import math
from dataclasses import replace

import numpy as np

from dksvd.engine.rows import batch_limit
from dksvd.engine.site import Part
from dksvd.engine.stage import Stage
from dksvd.engine.state import Census, State
from dksvd.methods.dictionary import class_dictionaries
from dksvd.methods.dictionary.class_dictionaries import ClassKSVD, Shape
from dksvd.methods.dictionary.discriminative import Schedule, refining_stage
from dksvd.methods.dictionary.options import DictionaryMethod
from dksvd.methods.dictionary.ridge import ridge_stage
from dksvd.methods.dictionary.screening import screening_stages
from dksvd.methods.dictionary.weighing import dictionary_grid
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.models.scaler import Moments, make_scaler
from dksvd.steps.calibration import Grid, calibration_stage

# A class gets twice the root of its rows in atoms, within this range. Every site repeats the work
# on all atoms at each step, so the top of the range falls for many classes or features.
_ATOMS_PER_ROOT_OF_ROWS, _MAX_ATOMS_PER_CLASS = 2, (8, 64)
_MAX_ATOMS, _MAX_ATOM_VALUES = 4096, 2**20
# The sparsity grows with the root of the features. Past half of them, any class fits any row.
_SPARSITY_PER_ROOT_OF_FEATURES, _SPARSITY_RANGE = 0.75, (8, 12)
# The code penalty is this over the features, since a few atoms cannot span a wide space anyway.
_PENALTY_TIMES_FEATURES, _MAX_PENALTY = 10, 0.1

# A short warm-up at a quarter of the sparsity makes each atom look like its class.
_WARMUP, _WARMUP_SPARSITY_DIVISOR = 6, 4
_WARMUP_BUDGET = 0.15  # under --epsilon, beside 1 for the refining
# More rows need more steps to be seen. Fewer than 90 leave the rate too little time to fall.
_STEPS_PER_ROOT_OF_ROWS, _STEPS_RANGE = 0.4, (90, 200)
_BATCH_ROWS, _BATCH_ROWS_PER_ATOM = 4096, 2  # enough for most atoms to have their support
_LEARNING_RATE, _MOMENTUM = 0.2, 0.8  # a shorter memory than Adam's usual one, for short runs
# Each step costs round trips. Where the rows still make several batches, the batch and the learning
# rate grow by up to this factor. It stops short of a rate of 0.55, at which the error jumps.
_MIN_BATCHES, _MAX_GROWTH = 4, 2
_STEP_SAVING_POWER, _WARMUP_SAVING_POWER = 1.5, 0.5  # the steps fall by these powers of the growth
# In more features the classes' residuals lie closer together, so they need a steeper softmax.
_INVERSE_TEMPERATURE_PER_OCTAVE, _INVERSE_TEMPERATURE_RANGE = 1.5, (8, 12)
_MAX_METRIC_FEATURES = 128  # the metric has features² values, which are summed at each step
# At 4, hard rows of overlapping classes are lost as well. At 11, wrong labels are memorised again.
_MAX_LOGIT_GAP = 8.0
# Each of two classes is broad, so a wrong label trails by far less than it does among many.
_TWO_CLASS_LOGIT_GAP = 3.0
# Under --epsilon the noise does not shrink with the batch, and it grows with the number of steps.
_PRIVATE_STEPS, _PRIVATE_INVERSE_TEMPERATURE = 12, 12.0
_PRIVATE_LEARNING_RATE, _PRIVATE_MOMENTUM = 0.35, 0.6
_PRIVATE_ROWS_PER_NOISE = 9  # for an atom; refining does with fewer than K-SVD alone

# Where classes outnumber the features, each class's atoms span much of its neighbours' space, so
# the code penalty is larger. It adds to every residual and draws their logarithms together, which
# takes a steeper softmax, under which rightly labelled rows trail further.
_CROWDED_PENALTY_TIMES_FEATURES, _CROWDED_MAX_PENALTY = 6, 0.3
_CROWDED_INVERSE_TEMPERATURE_PER_PENALTY, _CROWDED_MAX_LOGIT_GAP = 55, 15.0
# An atom moves only if enough hard rows use it, and such narrow rows cost little.
_CROWDED_ROWS_PER_ATOM, _CROWDED_MAX_BATCH_ROWS = 8, 10_240

# Validation rows above this share are too many to lose, so they join a last third of the steps.
# Those steps are gentle and keep the metric, so that the calibration still holds afterwards.
_MAX_UNUSED_SHARE, _LAST_STEPS_DIVISOR, _LAST_RATE_FACTOR, _LAST_BUDGET = 0.05, 3, 0.3, 0.5


class Refined(DictionaryMethod):
    NAME = "refined"

    def conflicts(self) -> dict[str, bool]:
        per_atom = self.schedule == "per-atom"
        return {
            "--schedule per-atom is for --method dksvd and ksvd": per_atom
        } | super().conflicts()

    def stages(self, state: State) -> list[Stage]:
        whole = self._private_schedule(state) if self.epsilon else self._schedule(state)
        reusing = _reuses_validation_rows(state)
        last = replace(
            whole,
            steps=whole.steps // _LAST_STEPS_DIVISOR if reusing else 0,
            learning_rate=_LAST_RATE_FACTOR * whole.learning_rate,
            part="learning",
            learns_metric=False,
        )
        growth = whole.learning_rate / _LEARNING_RATE
        usual = round(_WARMUP / growth**_WARMUP_SAVING_POWER)
        warmup = usual if self.warmup is None else self.warmup
        divisor = class_dictionaries.safe_divisor(self, state, _WARMUP_SPARSITY_DIVISOR)
        warm_up = ClassKSVD(self, warmup, 2 * whole.batch_rows / growth, divisor, screened=warmup)
        return [
            *screening_stages(self, state),
            class_dictionaries.start_stage(self, self._shape),
            warm_up.stage(state, _WARMUP_BUDGET),
            refining_stage(self, "refining", replace(whole, steps=whole.steps - last.steps), 1),
            *self.companions(state, "train"),
            calibration_stage(self.grid),
            refining_stage(self, "refining on all rows", last, _LAST_BUDGET),
            *(self.companions(state, "learning") if reusing else ()),
        ]

    def companions(self, state: State, part: Part) -> list[Stage]:
        """The stages of the predictors that calibration weighs against the dictionaries."""
        return [ridge_stage(self, state, part)]

    def grid(self, state: State) -> Grid:
        return dictionary_grid(self, state)

    def _shape(self, state: State) -> Shape:
        census, scaler = state[Census], make_scaler(state[Moments], self.scaling)
        affordable = min(_MAX_ATOMS, _MAX_ATOM_VALUES // scaler.width) // len(census.counts)
        wanted = _ATOMS_PER_ROOT_OF_ROWS * np.sqrt(census.training)
        wanted = np.clip(wanted, 1, np.clip(affordable, *_MAX_ATOMS_PER_CLASS)).astype(int)
        rows = census.learning if _reuses_validation_rows(state) else census.training
        sizes = class_dictionaries.share_atoms(self, state, wanted, rows, _PRIVATE_ROWS_PER_NOISE)
        usual = np.clip(_SPARSITY_PER_ROOT_OF_FEATURES * math.sqrt(scaler.inputs), *_SPARSITY_RANGE)
        sparsity = self.sparsity or max(1, int(min(usual, scaler.inputs / 2, sizes.max())))
        return Shape(scaler, sizes, sparsity, self._code_penalty(state))

    def _is_crowded(self, state: State) -> bool:
        return not self.epsilon and len(state[Moments].mean) < len(state[Census].counts)

    def _code_penalty(self, state: State) -> float:
        features = len(state[Moments].mean)
        usual = min(_MAX_PENALTY, _PENALTY_TIMES_FEATURES / features)
        crowded = min(_CROWDED_MAX_PENALTY, _CROWDED_PENALTY_TIMES_FEATURES / features)
        return max(usual, crowded) if self._is_crowded(state) else usual

    def _schedule(self, state: State) -> Schedule:
        features, rows = len(state[Moments].mean), state[Census].training.sum()
        steps = int(np.clip(_STEPS_PER_ROOT_OF_ROWS * math.sqrt(rows), *_STEPS_RANGE))
        atoms = len(found.atoms) if (found := state.get(DictionaryClassifier)) else 0
        batch, gap = max(_BATCH_ROWS, _BATCH_ROWS_PER_ATOM * atoms), _MAX_LOGIT_GAP
        beta = _INVERSE_TEMPERATURE_PER_OCTAVE * math.log2(features)
        beta = float(np.clip(beta, *_INVERSE_TEMPERATURE_RANGE))
        narrow = features <= _MAX_METRIC_FEATURES
        if narrow and self._is_crowded(state):
            batch = max(batch, min(_CROWDED_ROWS_PER_ATOM * atoms, _CROWDED_MAX_BATCH_ROWS))
            beta = max(beta, _CROWDED_INVERSE_TEMPERATURE_PER_PENALTY * self._code_penalty(state))
            gap = _CROWDED_MAX_LOGIT_GAP
        if state[Census].learned.sum() == 2:
            gap = _TWO_CLASS_LOGIT_GAP
        growth = min(rows / _MIN_BATCHES, batch_limit(features)) / batch
        growth = float(np.clip(growth, 1, _MAX_GROWTH))
        steps = int(steps / growth**_STEP_SAVING_POWER)
        steps = steps if self.iterations is None else self.iterations
        return Schedule(
            steps,
            batch_rows=min(growth * batch, batch_limit(features)),
            learning_rate=growth * _LEARNING_RATE,
            momentum=_MOMENTUM**growth,
            inverse_temperature=beta,
            all_steps=steps,
            max_logit_gap=gap,
            learns_metric=self.scaling == "auto" and narrow and features > 1,
        )

    def _private_schedule(self, state: State) -> Schedule:
        steps = _PRIVATE_STEPS if self.iterations is None else self.iterations
        rows = batch_limit(len(state[Moments].mean))
        return Schedule(
            steps,
            rows,
            _PRIVATE_LEARNING_RATE,
            _PRIVATE_MOMENTUM,
            _PRIVATE_INVERSE_TEMPERATURE,
            steps,
        )


def _reuses_validation_rows(state: State) -> bool:
    return state[Census].validation_share > _MAX_UNUSED_SHARE
