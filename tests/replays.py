"""Running one site's step by itself, to see what it would release."""

from dataclasses import replace

from dksvd.aggregation.contribution import Selected, Selection, Sum


def replay(step, answers=None):
    """The requests and the next state, given these answers, or else the site's own values."""
    requests, answer = [], None
    try:
        while True:
            requests.append(request := step.send(answer))
            assert answers is None or len(requests) <= len(answers), "this site makes more sums"
            if isinstance(request, Selection):
                answer = Selected({}, 0.0) if answers is None else answers[len(requests) - 1]
                continue
            total = Sum(request.values, 0.0) if answers is None else answers[len(requests) - 1]
            answer = replace(total, values=total.values.copy())  # a step may overwrite it
    except StopIteration as end:
        return requests, end.value
