"""The policy `distractor_aware`."""

import jax
import jax.numpy as jnp
import numpy as np

from vos_jax.bank import Bank
from vos_jax.policies import DistractorAware, Observation


def test_only_a_reliable_frame_that_shows_a_distractor_lasts():
    """Slots 1 to 3 lack a distractor, a high predicted IoU and a stable area, in that order."""
    policy, is_set = DistractorAware(), jnp.ones(4, bool)
    old, new = (Bank.from_frame({"x": jnp.ones((4, 2, 1))}, t, is_set, ~is_set) for t in (2, 3))
    old, new = (x.replace(notes=policy.notes(x, jnp.ones((4, 2)))) for x in (old, new))
    old = old.replace(notes=old.notes | {"area": jnp.full((4, 2), 0.1)})
    candidates = np.full((4, 3, 8, 8), -1.0)
    candidates[:, :, :2, :2] = candidates[[0, 2, 3], 1, 6:, 6:] = 1
    ious, areas = np.array([0.9, 0.9, 0.7, 0.9]), np.array([0.11, 0.1, 0.1, 0.13])
    reviewed = jax.jit(policy.review)(
        old, new, Observation(np.ones(4), ious, ious, areas, candidates)
    )
    assert reviewed.notes["lasting"].all(1).tolist() == [True, False, False, False]
    assert reviewed.valid.all()
