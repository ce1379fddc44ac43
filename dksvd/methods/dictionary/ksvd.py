"""Cloud K-SVD, the paper's baseline: a dictionary for each class, and the least residual wins.

Without labels all rows are one class, and this is plain federated dictionary learning.
"""

from dataclasses import replace
from functools import partial

from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import State
from dksvd.methods.dictionary.class_dictionaries import ClassKSVD, Shape, paper_shape, start_stage
from dksvd.methods.dictionary.options import DictionaryMethod
from dksvd.methods.dictionary.screening import screening_stages
from dksvd.methods.dictionary.weighing import dictionary_grid
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.steps.calibration import calibration_stage

_ITERATIONS = 30  # the error has levelled off by then
# Finding outliers makes an iteration several times slower, so only the last ones leave them out.
# Ten are enough for the atoms to forget them.
_SCREENED = 10
_CODE_PENALTY = 0.1  # where the sparsity is near the features, or every class would fit every row
_PRIOR_WEIGHT = 0.5  # a larger class has more atoms, which accounts for about half of its share

# Without labels, the aim is the least residual in the fewest iterations. The sparsity grows from
# one over the first third of the run, which spreads the atoms over the rows.
_GROWING_SHARE = 1 / 3
# An atom's own coefficients hold it back, so it gains from overshooting until the run settles.
_FIRST_STEP_SIZE, _LAST_STEP_SIZE = 1.8, 0.7
# Early steps need only a rough direction, so the batch starts small and grows eightfold.
_MIN_BATCH_ROWS, _LAST_ROWS_PER_ATOM, _BATCH_GROWTH = 2048, 24.25, 8


class CloudKSVD(DictionaryMethod):
    NAME = "ksvd"
    NEEDS_LABELS = False

    def stages(self, state: State) -> list[Stage]:
        repeats = (self.warmup or 0) + (_ITERATIONS if self.iterations is None else self.iterations)
        ksvd = ClassKSVD(self, repeats)
        if state.encoding.classes:
            # --validation-share 0 asks for the paper's rule alone, whatever the classes' sizes.
            prior_weight = 0.0 if self.validation_share == 0 else _PRIOR_WEIGHT
            return [
                *screening_stages(self, state),
                start_stage(self, self._classifying_shape),
                replace(ksvd, screened=_SCREENED).stage(state),
                calibration_stage(partial(dictionary_grid, self, prior_weight=prior_weight)),
            ]
        if self.schedule == "per-atom":
            return [start_stage(self, partial(paper_shape, self)), ksvd.stage(state)]
        annealing = replace(ksvd.stage(state), step=partial(_anneal, ksvd))
        return [start_stage(self, self._fitting_shape), annealing]

    def _classifying_shape(self, state: State) -> Shape:
        shape = paper_shape(self, state)
        spanning = 2 * shape.sparsity > shape.scaler.width
        return replace(shape, code_penalty=_CODE_PENALTY) if spanning else shape

    def _fitting_shape(self, state: State) -> Shape:
        return replace(paper_shape(self, state), order_recursive=True)


def _anneal(ksvd: ClassKSVD, site: Site, state: State) -> Summing[State]:
    done, atoms = (state.iteration + 1) / ksvd.repeats, len(state[DictionaryClassifier].atoms)
    rows = max(_MIN_BATCH_ROWS, _LAST_ROWS_PER_ATOM * atoms * _BATCH_GROWTH ** (done - 1))
    return replace(
        ksvd,
        batch_rows=rows * ksvd.job.profile.batch_factor,
        sparsity_divisor=max(1, _GROWING_SHARE / done),
        step_size=_FIRST_STEP_SIZE + (_LAST_STEP_SIZE - _FIRST_STEP_SIZE) * done,
    ).step(site, state)
