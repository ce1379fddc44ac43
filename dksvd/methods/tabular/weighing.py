"""The calibrations that are plausible for logistic regression, alone or with trees and atoms."""

from functools import partial
from itertools import product

import numpy as np

from dksvd.engine.job import Job
from dksvd.engine.stage import Stage
from dksvd.engine.state import Census, State
from dksvd.methods.tabular.boosting import Growing
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.models.linear import LinearClassifier
from dksvd.models.predictor import Predictor
from dksvd.models.quantiles import Quantiles
from dksvd.models.trees import BoostedTrees
from dksvd.steps.calibration import Grid, calibration_stage

# The overall factor, in octaves. A table's penalties are estimated, so its scores are most often
# right as they are. The prior has heavy tails, for classes that are far apart.
_OCTAVES = np.array([-2, -1.25, -0.75, -0.45, -0.25, -0.1, 0, 0.1, 0.25, 0.45, 0.7, 1, 1.4, 2])
_OCTAVES_SCALE, _LOOSE_OCTAVES_SCALE = 0.2, 0.6
_PRIVATE_OCTAVES_SCALE = 1.2  # the noise may have left the scores nothing to say
_PRIVATE_OCTAVES = np.array([-4, -1.75, -0.75, 0, 0.5, 1, 1.75])
_TREE_WEIGHTS, _USUAL_TREE_WEIGHT, _TREE_WEIGHT_STD = np.array([0, 0.4, 0.8, 1.2]), 0.8, 0.4
_DICTIONARY_SHARES = np.array([0, 0.15, 0.3, 0.5, 0.7, 0.85, 1])
_DICTIONARY_INVERSE_TEMPERATURE = 8.0  # at which they are about calibrated alone
_PRIOR_OFFSETS, _PRIOR_STD = np.array([-0.4, 0, 0.4]), 0.3  # only the dictionaries need them


def weighing_stages(job: Job, state: State) -> list[Stage]:
    return [calibration_stage(partial(blend_grid, job))]


def blend_grid(job: Job, state: State) -> Grid:
    """The dictionaries have a share of one vote, and the logistic model with its trees the rest."""
    trees, atoms = state.get(BoostedTrees), state.get(DictionaryClassifier)
    has_trees, single = bool(trees and len(trees.columns)), np.zeros(1)
    axes = [
        _OCTAVES,
        _TREE_WEIGHTS if has_trees else single,
        _DICTIONARY_SHARES if atoms else single,
        _PRIOR_OFFSETS if atoms else single,
    ]
    if job.epsilon:  # each candidate costs budget, and two classes have a calibration of their own
        enough = state[Census].learned.sum() == 2 and not atoms
        axes = [single if enough else _PRIVATE_OCTAVES, single + has_trees, axes[2][::3], single]
    octave, tree_weight, share, offset = np.array(list(product(*axes))).T

    scale = _OCTAVES_SCALE if state.get(Quantiles) else _LOOSE_OCTAVES_SCALE
    scale = _PRIVATE_OCTAVES_SCALE if job.epsilon else scale
    scale += share * (_LOOSE_OCTAVES_SCALE - scale)
    log_prior = -1.5 * np.log1p((octave / scale) ** 2 / 2) - np.log(scale)
    log_prior -= (
        ((tree_weight - _USUAL_TREE_WEIGHT) / _TREE_WEIGHT_STD) ** 2 + (offset / _PRIOR_STD) ** 2
    ) / 2
    if len(axes[0]) > 1:  # the points are unevenly spaced
        log_prior += np.log(np.interp(octave, axes[0], np.gradient(axes[0])))

    # The trees' weight leads from the logistic model alone to the boosted model as it was trained.
    factor, replaced = 2**octave, 1 - state[Growing].linear_weight if trees else 0
    weights = {
        DictionaryClassifier: factor * share * _DICTIONARY_INVERSE_TEMPERATURE,
        LinearClassifier: factor * (1 - share) * (1 - tree_weight * replaced),
        BoostedTrees: factor * (1 - share) * tree_weight,
    }
    # The factor scales each score's distance from the classes' shares, and not the shares.
    prior_weight = (1 - factor) * (1 - share) + share * offset
    members = [weights[type(member)] for member in state.all(Predictor)]
    return Grid(np.column_stack([*members, prior_weight]), log_prior, drops_members=True)
