"""`sam2` against transformers' `Sam2VideoModel`: stored outputs and, with PyTorch, live ones."""

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import vos_jax
from data_pipelines.images import list_images
from tests.parity import sam2_reference as reference
from vos_jax import Prompt
from vos_jax.networks.sam2 import Sam2
from vos_jax.tracking.prompter import Prompter
from vos_jax.weights.loading import load_prompt_variables

pytestmark = pytest.mark.usefixtures("optimized_compiles", "local_device")

STORED = np.load(reference.REFERENCE_PATH)
PROMPTS = {
    "point": Prompt(points=[(20, 9)]),
    "box": Prompt((4, 6, 50, 40)),
    "box_and_points": Prompt((4, 6, 50, 40), [(20, 9)], [(60, 30)]),
}
stored_and_live = pytest.mark.parametrize(
    "is_live",
    [pytest.param(False, id="stored"), pytest.param(True, id="live", marks=pytest.mark.torch)],
)


@stored_and_live
@pytest.mark.parametrize("case", ["present", "absent"])
def test_tracking_logits_match_transformers(case, is_live):
    weights = reference.make_tracking_weights(case == "present")
    step = jax.jit(vos_jax.step, static_argnums=0)
    state = vos_jax.init(weights.model, (128, 128), objects=3)  # one slot is padding
    logits = {"coarse": [], "final": []}
    for index, frame in enumerate(reference.FRAMES):
        has_input_mask = index in reference.INPUT_MASK_INDICES
        mask = reference.GROUND_TRUTH[index] * has_input_mask
        state, output = step(weights.model, weights.variables, state, frame, mask)
        if not has_input_mask:
            logits["coarse"].append(np.asarray(output.details["logits"])[:2])
            logits["final"].append(np.asarray(output.logits)[1:3])

    # An absent object's final logits are constant, so the decoder's logits are compared too.
    assert (STORED[f"{case}/coarse"].std((1, 2, 3)) > 0.1).all()
    assert ((STORED[f"{case}/final"] > -1024).all((1, 2, 3)) == (case == "present")).all()
    for name, planes in logits.items():
        actual = reference.subsample_logits(np.stack(planes))
        np.testing.assert_allclose(actual, STORED[f"{case}/{name}"], atol=2e-3)
    if is_live:
        for name, expected in reference.compute_tracking_reference(case == "present").items():
            np.testing.assert_allclose(logits[name], expected, atol=2e-3)


@stored_and_live
@pytest.mark.parametrize("name", PROMPTS)
def test_prompt_logits_match_transformers(name, is_live, tmp_path, monkeypatch):
    """The weights are loaded as the published ones are: from a file in transformers' format."""
    weights = reference.make_prompt_weights()
    state_dict = reference.convert_to_state_dict(weights)
    if is_live:
        model = reference.create_reference_model(weights)
        state_dict = {key: x.contiguous().numpy().copy() for key, x in model.state_dict().items()}
    safetensors.numpy.save_file(state_dict, path := tmp_path / "model.safetensors")
    monkeypatch.setattr(Sam2, "get_pretrained_source", lambda _: str(path))
    prompter = Prompter(weights.model.network, load_prompt_variables(weights.model.network))

    logits = prompter.predict_logits(reference.PROMPT_FRAME, {1: PROMPTS[name]})[1]

    expected = STORED[f"prompt/{name}"]
    assert expected.std() > 0.1
    np.testing.assert_allclose(reference.subsample_logits(logits), expected, atol=1e-3)
    if is_live:
        np.testing.assert_allclose(logits, reference.compute_prompt_reference(name), atol=1e-3)


@pytest.mark.slow
@pytest.mark.torch
def test_real_weights_match_transformers_at_side_1024(shared_data, real_weights):
    import torch
    import transformers

    davis = shared_data / "DAVIS"
    paths = list_images(davis / "JPEGImages/480p/disc-jockey")[:11]
    frames = [vos_jax.read_frame(path) for path in paths]
    first_mask = vos_jax.read_mask(davis / "Annotations/480p/disc-jockey/00000.png").ids

    def resize_planes(x, size, antialias=False):
        return torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=antialias)

    masks = torch.tensor(first_mask == np.arange(1, 4)[:, None, None])[None].float()
    logits = reference.track_with_reference_model(
        reference.use_single_mask_pointer(
            transformers.Sam2VideoModel.from_pretrained("facebook/sam2.1-hiera-tiny").eval()
        ),
        [
            np.asarray(Image.fromarray(frame).resize((1024, 1024), Image.BILINEAR))
            for frame in frames
        ],
        {0: resize_planes(masks, (1024, 1024), antialias=True)[0] >= 0.5},
    )
    logits = resize_planes(torch.tensor(logits), first_mask.shape).numpy()
    expected = np.where(logits.max(1) > 0, logits.argmax(1) + 1, 0)
    tracker = vos_jax.Tracker.load("sam2-exact")
    tracker.step(frames[0], first_mask)
    agreement = np.mean([tracker.step(frame) for frame in frames[1:]] == expected[1:])
    print(f"{agreement:.4%} of pixels agree")
    assert agreement >= 0.999
