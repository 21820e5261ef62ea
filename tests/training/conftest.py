import json

import pytest

from tests.helpers.toy import SHORT_RUN_SETTINGS, StochasticToy
from tests.training.runs import share_gradient_functions, train_and_count_compilations
from vos_jax.networks import NETWORKS

REFERENCE_SETTINGS = {
    "toy": {},
    "paper": {"network.name": "paper"},
    "unrolled": {
        "network.name": "stochastic_toy",
        "clip.unroll": True,
        "clip.frames": 3,
        # Each has one object count, so it compiles once.
        "sources.discs.sequences": ("train-0", "train-5"),
        "validation.sequences": ("val-0", "val-2"),
        "optimizer.ema_decay": 0.5,
    },
}


@pytest.fixture(params=["toy", pytest.param("paper", marks=pytest.mark.slow)])
def reference_workdir(request, tmp_path_factory, toy_network):
    """An uninterrupted run with every checkpoint. The test's runs have the same settings."""
    workdir = tmp_path_factory.getbasetemp() / f"reference-{request.param}"  # shared by modules
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(NETWORKS._classes, "stochastic_toy", StochasticToy)
        for name, value in REFERENCE_SETTINGS[request.param].items():
            patch.setitem(SHORT_RUN_SETTINGS, name, value)
        if not (workdir / "compilations.json").exists():
            with pytest.MonkeyPatch.context() as recording_patch:
                share_gradient_functions(recording_patch, should_reuse=False)
                counts = train_and_count_compilations(workdir, {"profile_steps": 1})
            (workdir / "compilations.json").write_text(json.dumps(counts))
        share_gradient_functions(patch)
        yield workdir
