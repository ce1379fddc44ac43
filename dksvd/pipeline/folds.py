"""Cross-validation as one job: the model, and then one more training for each fold or site.

The trainings share only the names of classes and categories. At the end each row is scored by the
model that did not see it, and one evaluation gives the figures of all rows and of each part.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dksvd.aggregation.accounting import epsilon_spent
from dksvd.base.errors import Refusal
from dksvd.base.records import Record, Tagged
from dksvd.engine.job import MAX_FOLDS
from dksvd.engine.rows import Rows
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, budgeted, local_stage
from dksvd.engine.state import Census, State
from dksvd.methods import Method
from dksvd.models.predictor import Ensemble, FeatureExtractor
from dksvd.models.scores import Scored
from dksvd.steps import vocabulary
from dksvd.steps.calibration import make_ensemble
from dksvd.steps.evaluation import score, sum_with_folds, sum_with_sites

# Shares of the privacy budget. The trainings divide what is left evenly.
_NAMES, _EVALUATION = 0.01, 0.1

TrainingStages = Callable[[Method, State, bool], list[Stage]]
"""Those of one training, whose budgets add up to one. The flag is set for a fold's."""


class FoldModel(Record):
    extractor: FeatureExtractor | None
    ensemble: Ensemble

    def logits(self, features: np.ndarray) -> np.ndarray:
        extractor = self.extractor
        return self.ensemble.logits(extractor.apply_in_blocks(features) if extractor else features)


class Trained(Tagged):
    """The trainings that have ended. The rest of the state belongs to the one under way."""

    whole: State  # at the end of the training on all rows
    models: tuple[FoldModel, ...] = ()
    repeats: tuple[int, ...]  # of each of their stages


def fold_stages(job: Method, sites: int, training: TrainingStages, state: State) -> list[Stage]:
    count, trained = job.folds or sites, state.get(Trained)
    if not 2 <= count <= MAX_FOLDS:
        raise Refusal(f"--leave-site-out needs 2 to {MAX_FOLDS} sites: use --folds")
    share = (1 - _NAMES - _EVALUATION) / (count + 1)
    # A method sizes itself by ε, so it is told the ε that its share amounts to.
    epsilon = job.epsilon and epsilon_spent(job.epsilon, job.delta, share)
    inner = job.replace(folds=None, leave_site_out=False, test_share=0, epsilon=epsilon)
    fold, stages = len(trained.models) if trained else -1, budgeted([(_NAMES, [vocabulary.STAGE])])
    stages += map(_placeholder, trained.repeats if trained else ())
    if fold < count:
        title = f"fold {fold + 1} of {count}: " if trained else ""
        own = [
            replace(
                stage,
                name=title + stage.name,
                step=partial(_without_fold, inner, stage),
                budget=share * stage.budget,
            )
            for stage in training(inner, state, bool(trained))
        ]
        repeats = (*(stage.repeats for stage in own), 1)
        stages += [*own, local_stage(title + "ending", partial(_end_training, inner, repeats))]
        stages += map(_placeholder, repeats * (count - 1 - fold))
    return [*stages, Stage("evaluation", _evaluate, budget=_EVALUATION, sums=5)]


def _placeholder(repeats: int) -> Stage:
    """Stands for a stage of another training, so that places and progress count on."""
    return replace(local_stage("", lambda state: state), repeats=repeats)


def _without_fold(job: Method, stage: Stage, site: Site, state: State) -> Summing[State]:
    def make() -> Site:
        own = replace(site, job=job, test_table=None)
        if trained is None:
            return own
        held_out = _fold_numbers(site, trained.whole) == len(trained.models)
        return replace(own, held_out=held_out, tell_owner=lambda notice: None)

    trained = state.get(Trained)
    return stage.step(site.keep("fold", trained, make), state)


def _fold_numbers(site: Site, whole: State) -> np.ndarray:
    if site.job.folds:
        return site.folds(whole, site.job.folds)
    return np.full(len(site.table), site.names.index(site.name))


def _end_training(job: Method, repeats: tuple[int, ...], state: State) -> State:
    if trained := state.get(Trained):
        model = FoldModel(extractor=state.get(FeatureExtractor), ensemble=make_ensemble(job, state))
        trained = trained.replace(
            models=(*trained.models, model), repeats=trained.repeats + repeats
        )
    else:
        trained = Trained(whole=state, repeats=repeats)
    return state.replace(results=(trained,), curves={}, notes=(), details=())


def _evaluate(site: Site, state: State) -> Summing[State]:
    trained, classes = state[Trained], state.encoding.classes
    whole, source = trained.whole, site.source(state.encoding)
    counted = (source.labels >= 0) & source.in_sum(whole[Census].group_slots, 0)
    numbers = _fold_numbers(site, whole)
    parts = [
        score(Rows(source, np.flatnonzero(counted & (numbers == fold)), None, 0), model.logits)
        for fold, model in enumerate(trained.models)
    ]
    if site.job.folds:
        found, notes = yield from sum_with_folds(site, classes, parts)
    else:
        found, notes = yield from sum_with_sites(site, classes, Scored.joined(parts))
    if site.test_table is not None:
        site.tell_owner("A cross-validation does not use this site's own test rows.")
    kept = {name: getattr(whole, name) for name in ("results", "curves", "notes", "details")}
    state = state.replace(**kept).having(trained).noting(*notes)
    if found is None:
        return state.noting("There are too few rows for figures.")
    return state.having(found.replace(cross_validated="folds" if site.job.folds else "sites"))
