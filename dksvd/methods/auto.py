"""The default method, which picks from the others by the kind of data and on validation rows."""

import math
from dataclasses import replace
from enum import Enum
from functools import partial

from dksvd.aggregation.accounting import noise_multiplier
from dksvd.engine.site import Part
from dksvd.engine.stage import Stage, local_stage
from dksvd.engine.state import Census, State
from dksvd.methods.dictionary.options import DictionaryMethod
from dksvd.methods.dictionary.refined import Refined
from dksvd.methods.method import Demand, Method
from dksvd.methods.tabular.logistic import logistic_stages
from dksvd.methods.tabular.trees import holding_out_stage, last_stages, tree_bytes, tree_stages
from dksvd.methods.tabular.weighing import blend_grid, weighing_stages
from dksvd.models.predictor import FeatureExtractor, Predictor
from dksvd.models.quantiles import Quantiles
from dksvd.models.scaler import Moments
from dksvd.steps.calibration import Grid, make_ensemble

# Whoever sets one of these has the dictionaries in mind.
_DICTIONARY_DEFAULTS = {
    name: field.default
    for name, field in DictionaryMethod.model_fields.items()
    if name == "iterations" or name not in Method.model_fields
}
# Dictionaries model how measurements vary together. Categories and gaps leave them little to add.
_MIN_MEASURED_SHARE = 0.85
# Under --epsilon, a class needs so many rows for each unit of the noise's length to afford enough
# atoms. A signal's classes are far apart even for a linear classifier, so there it takes more.
_MIN_ROWS_PER_NOISE_LENGTH, _MIN_SIGNAL_ROWS_PER_NOISE_LENGTH = 20, 40
_COMPANION_BUDGET = 0.5  # of logistic regression, beside 1 for refining the dictionaries


class Choice(Enum):
    """Each value tells the user why."""

    ASKED = "The job sets options of the dictionaries, so `auto` used dictionaries."
    DENSE = "The rows are signals, images or embeddings, so `auto` chose dictionaries."
    MEASUREMENTS = "The features are nearly all numbers, so `auto` tried dictionaries too."
    MIXED = "The table has categories or gaps, so `auto` tried logistic regression and trees."
    NOISY = "`auto` chose logistic regression, which copes best with --epsilon on these rows."


class Auto(Refined):
    NAME = "auto"

    def stages(self, state: State) -> list[Stage]:
        choice = self._choice(state)
        if choice is Choice.NOISY:
            stages = [*logistic_stages(self, state), *weighing_stages(self, state)]
        elif choice is Choice.MIXED:
            weighing = weighing_stages(self, state)
            stages = [*tree_stages(self, state), *weighing, *last_stages(self, state)]
        else:
            stages = super().stages(state)
        if choice in (Choice.MIXED, Choice.MEASUREMENTS):
            stages.insert(0, holding_out_stage(self))
        return [*stages, local_stage("choosing", partial(self._say_what_was_chosen, choice))]

    def companions(self, state: State, part: Part) -> list[Stage]:
        if self._choice(state) is not Choice.MEASUREMENTS:
            return super().companions(state, part)
        if part == "learning":
            return last_stages(self, state)
        if not self.epsilon:
            return tree_stages(self, state)
        stages = logistic_stages(self, state)
        return [replace(stage, budget=_COMPANION_BUDGET * stage.budget) for stage in stages]

    def grid(self, state: State) -> Grid:
        blended = self._choice(state) is Choice.MEASUREMENTS
        return blend_grid(self, state) if blended else super().grid(state)

    def demand(self, features: int, classes: int, state: State | None = None) -> Demand:
        usual = super().demand(features, classes, state)
        if state and state.get(Moments) and self._choice(state) in (Choice.MIXED, Choice.NOISY):
            usual = Method.demand(self, features, classes)
        return replace(usual, memory_bytes=usual.memory_bytes + tree_bytes(classes, state))

    def _choice(self, state: State) -> Choice:
        """It rests on set-up alone, so it holds for the whole run."""
        if any(getattr(self, name) != default for name, default in _DICTIONARY_DEFAULTS.items()):
            return Choice.ASKED
        census, quantiles = state[Census], state.get(Quantiles)
        if self.epsilon:
            per_class = census.learning[census.learned].mean()
            noise = noise_multiplier(self.epsilon, self.delta) * math.sqrt(len(state[Moments].mean))
            signal = quantiles is None and state.get(FeatureExtractor) is None
            least = _MIN_SIGNAL_ROWS_PER_NOISE_LENGTH if signal else _MIN_ROWS_PER_NOISE_LENGTH
            if per_class < least * noise:
                return Choice.NOISY
        if quantiles is None:
            return Choice.DENSE
        columns = len(quantiles.present) + sum(map(bool, state.encoding.categories))
        measured = quantiles.present.sum() >= _MIN_MEASURED_SHARE * columns
        measured |= bool(state.encoding.columns.pretrained) and not self.epsilon
        if self.epsilon:
            return Choice.MEASUREMENTS if measured and census.learned.sum() > 2 else Choice.NOISY
        return Choice.MEASUREMENTS if measured else Choice.MIXED

    def _say_what_was_chosen(self, choice: Choice, state: State) -> State:
        used = [member.summary for member in make_ensemble(self, state).members]
        tried = [member.summary for member in state.all(Predictor) if member.summary not in used]
        idle = f" It left out what did not help: {'; '.join(tried)}." if tried else ""
        return state.noting(f"{choice.value} The model has {'; '.join(used)}.{idle}")
