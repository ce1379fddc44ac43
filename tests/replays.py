"""Running one site's step by itself, to see what it would release."""

from dataclasses import replace

from dksvd.privacy.releases import Sum


def replay(step, sums=None):
    """The releases and the next state, given these sums, or else the site's own values."""
    releases, answer = [], None
    try:
        while True:
            releases.append(step.send(answer))
            assert sums is None or len(releases) <= len(sums), "this site makes more sums"
            total = Sum(releases[-1].values, 0.0) if sums is None else sums[len(releases) - 1]
            answer = replace(total, values=total.values.copy())  # a step may overwrite it
    except StopIteration as end:
        return releases, end.value
