"""The paper's schedule: atom by atom, each by the distributed power method (section III-B2)."""

from dataclasses import replace

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.engine.stage import Summing
from dksvd.methods.dictionary.block_update import Batch, count_usage
from dksvd.methods.dictionary.options import DictionaryMethod
from dksvd.sparse.dictionary import unit_rows


def per_atom_update(
    job: DictionaryMethod, batch: Batch, random: np.random.Generator
) -> Summing[tuple[np.ndarray, float]]:
    """The next atoms, and the mean squared residual under the present ones.

    Groups share no rows, so their k-th atoms go in the same messages.
    """
    dictionary, codes = batch.dictionary, batch.codes
    atoms, starts = dictionary.atoms.copy(), dictionary.starts
    everyone = np.ones_like(codes.residual, bool)
    usage = yield from count_usage(job, batch, everyone, codes.residual[:, 0])
    index, value = codes.index[:, 0], codes.value[:, 0]
    residual = dictionary.residuals(batch.rows, codes, np.argwhere(everyone))
    users, places = np.nonzero(value)
    order = np.argsort(index[users, places], kind="stable")
    uses = np.split(order, np.searchsorted(index[users, places][order], np.arange(1, len(atoms))))
    common_starts = unit_rows(random.standard_normal(atoms.shape))

    for turn in range(int(np.diff(starts).max())):
        turning = [k for k in (starts[:-1] + turn)[np.diff(starts) > turn] if usage.supported[k]]
        if not turning:
            continue
        # E_k^R, transposed. At a site that does not use the atom it has no rows, and adds zeros.
        errors = [
            residual[users[uses[k]]] + value[users[uses[k]], places[uses[k]], None] * atoms[k]
            for k in turning
        ]
        directions = common_starts[turning]
        for _ in range(job.power_steps):
            own = np.stack([(e @ q) @ e for e, q in zip(errors, directions, strict=True)])
            total = yield Contribution(
                Kind.ATOMS,
                own,
                sensitivity=1,
                min_noise=0,
                max_rows=batch.max_rows * job.profile.unclipped_headroom,
                iterative=True,
                layouts=(replace(batch.layout, updated=np.array(turning)),),
            )
            directions = unit_rows(total.values)
        for k, error, direction in zip(turning, errors, directions, strict=True):
            if direction.any():
                atoms[k] = direction if direction @ common_starts[k] >= 0 else -direction
            residual[users[uses[k]]] = error - np.outer(error @ atoms[k], atoms[k])
    return atoms, usage.loss
