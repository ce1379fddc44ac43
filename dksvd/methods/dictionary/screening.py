"""Small dictionaries that are trained first, only to find the outliers of two broad classes.

With few rows for each feature, full dictionaries fit a wrong label within a step or two, and from
then on vouch for it. A few atoms seldom do, so their verdict is kept for the rest of the run.
"""

from dataclasses import replace
from functools import partial

from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, local_stage
from dksvd.engine.state import Census, State
from dksvd.methods.dictionary import class_dictionaries
from dksvd.methods.dictionary.class_dictionaries import ClassKSVD, Shape
from dksvd.methods.dictionary.discriminative import Optimiser, Schedule, refining_stage
from dksvd.methods.dictionary.options import DictionaryMethod
from dksvd.methods.dictionary.outliers import Screen
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.models.scaler import Moments, make_scaler

_MAX_ROWS_PER_FEATURE = 4  # with more, the usual rules for outliers are enough
# Ten atoms begin to memorise too, and four reject many rows whose labels are right.
_ATOMS_PER_CLASS, _WARMUP = 6, 4
_STEPS = 20
_SCHEDULE = Schedule(
    steps=_STEPS,
    batch_rows=4096,
    learning_rate=0.2,
    momentum=0.8,
    inverse_temperature=12,
    all_steps=_STEPS,
    max_logit_gap=3,
)
_NAME = "finding outliers"


def screening_stages(job: DictionaryMethod, state: State) -> list[Stage]:
    """They leave a Screen, if the job needs one."""
    census, features = state[Census], len(state[Moments].mean)
    few_rows = census.training.sum() < _MAX_ROWS_PER_FEATURE * features
    if not (job.profile.drops_outliers and census.learned.sum() == 2 and few_rows):
        return []
    stages = [
        Stage(_NAME, partial(_start, job)),
        ClassKSVD(job, _WARMUP, _SCHEDULE.batch_rows).stage(state),
        refining_stage(job, _NAME, _SCHEDULE, 1),
        local_stage(_NAME, _set_aside),
    ]
    return [replace(stage, name=_NAME) for stage in stages]


def _start(job: DictionaryMethod, site: Site, state: State) -> Summing[State]:
    """The usual first atoms, without their note, which would be taken for the model's."""
    started = yield from class_dictionaries.first_atoms(job, partial(_shape, job), site, state)
    return state.having(started[DictionaryClassifier])


def _shape(job: DictionaryMethod, state: State) -> Shape:
    unsized, rows = job.replace(atoms=None), state[Census].training  # --atoms is for the model
    sizes = class_dictionaries.share_atoms(unsized, state, _ATOMS_PER_CLASS, rows)
    return Shape(make_scaler(state[Moments], job.scaling), sizes, int(sizes.max()))


def _set_aside(state: State) -> State:
    """The main training then starts afresh, without this one's atoms and curves."""
    own = DictionaryClassifier, Optimiser
    others = [result for result in state.results if not isinstance(result, own)]
    screen = Screen(classifier=state[DictionaryClassifier])
    return state.replace(results=(*others, screen), curves={})
