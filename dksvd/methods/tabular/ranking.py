"""Which number columns of a wide table say something alone.

Among thousands of columns, logistic regression would fit the noise in all the others, and the
trees would stop before they came upon the few that matter.
"""

import numpy as np

from dksvd.base.records import Array, Tagged
from dksvd.engine.job import Job
from dksvd.engine.rows import batch_limit
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import Census, State
from dksvd.models.explanation import Explanation
from dksvd.models.quantiles import Quantiles
from dksvd.steps.relevance import MAX_GROUPS, QUARTILES, measure_relevance

_MIN_COLUMNS = 100  # among fewer, the estimated penalties and the trees soon find their own way
# A weight w on a standardised column gives it a χ² of w² × rows × Gini impurity / 2. Coarse bins
# and the other columns' effects hide about half of that.
_SQUARED_WEIGHT = 4
_LEADING = 32  # so many columns are explained one by one, however wide the table


class Ranking(Tagged):
    """For each feature. Those that are not ranked have no evidence, and may have any weight."""

    evidence: Array  # as in measure_relevance
    precisions: Array  # one over the square of the weight that the evidence suggests


def ranking_stage(job: Job, state: State) -> Stage:
    quantiles = state.get(Quantiles)
    wide = quantiles is not None and len(quantiles.values) >= _MIN_COLUMNS
    return Stage("ranking columns", _rank, repeats=int(wide and not job.epsilon))


def _rank(site: Site, state: State) -> Summing[State]:
    """Only the training rows take part, or the validation rows would favour the chosen columns."""
    census, quartiles, width = state[Census], state[Quantiles].at(QUARTILES), state.encoding.width
    rate = min(1.0, batch_limit(width) / census.counts.sum())
    rows = site.rows(state, "train").sample(rate, state.step)
    values = rows.features()[:, : len(quartiles)]
    evidence = yield from measure_relevance(values, rows.labels, census.learned, quartiles)
    impurity = 1 - ((census.counts / census.counts.sum()) ** 2).sum()
    seen = min(1, (MAX_GROUPS - 1) / (census.learned.sum() - 1))  # of the classes' differences
    squares = _SQUARED_WEIGHT * evidence / (rate * census.training.sum() * impurity * seen)
    # Columns may matter only together, so those without evidence keep one squared logit in all.
    precisions, others = 1 / np.maximum(squares, 1 / len(evidence)), width - len(evidence)
    leading = [state.encoding.columns.numbers[at] for at in np.argsort(-evidence)[:_LEADING]]
    return state.having(
        Ranking(evidence=np.pad(evidence, (0, others)), precisions=np.pad(precisions, (0, others))),
        Explanation(leading=leading),
    )
