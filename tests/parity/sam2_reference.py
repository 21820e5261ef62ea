"""Reference outputs of transformers' `Sam2VideoModel`, on seeded toy weights.

`sam2.npz` holds a subsample of them, for tests that run without PyTorch. To regenerate it, install
the `parity` extra and run `python -m tests.parity.sam2_reference`.
"""

import functools
from pathlib import Path

import jax
import numpy as np
from flax import traverse_util
from PIL import Image

from tests.helpers.tiny import make_box_video, make_tiny_weights
from vos_jax import Weights
from vos_jax.diagnostics.seeded import make_seeded_tensor
from vos_jax.networks.common.normalization import normalize_image
from vos_jax.networks.sam2.key_mappings import TRANSFORMERS_MAPPING
from vos_jax.networks.sam2.presets import PRESETS
from vos_jax.networks.sam2.sizes import SIZES

REFERENCE_PATH = Path(__file__).with_name("sam2.npz")
# Long enough for the recent window and the pointer buffer to wrap. Frame 9 is a correction.
FRAMES, GROUND_TRUTH = make_box_video(20, (128, 128))
INPUT_MASK_INDICES = (0, 9)
PROMPT_FRAME = make_box_video(1, (48, 64))[0][0]
# By name: SAM 2.1's (x, y) coordinates in `PROMPT_FRAME`, and its point labels.
POINT_PROMPTS = {
    "point": ([(20.5, 9.5)], [1]),
    "box": ([(4, 6), (50, 40)], [2, 3]),
    "box_and_points": ([(4, 6), (50, 40), (20.5, 9.5), (60.5, 30.5)], [2, 3, 1, 0]),
}


def subsample_logits(logits):
    """Keeps at most 16x16 values of each plane, at an odd stride that covers every pixel phase."""
    stride = logits.shape[-1] // 16 + 1
    return logits[..., ::stride, ::stride]


def make_tracking_weights(is_present):
    settings = PRESETS["sam2-exact"] | {"network.side": 128, "bank.chunk": 100}
    weights = make_tiny_weights("sam2", settings)
    if not is_present:
        weights = Weights(weights.model, jax.tree.map(np.copy, weights.variables))
        weights.variables["params"]["mask_decoder"]["presence"]["out"]["bias"][:] = -9
    return weights


def make_prompt_weights():
    """Returns seeded weights that include the tensors for point prompts."""
    weights = make_tiny_weights("sam2", {"network.refine": False})
    shapes = weights.model.network.get_prompt_shapes()
    tensors = weights.tensors() | {path: make_seeded_tensor(path, x) for path, x in shapes.items()}
    return Weights(weights.model, traverse_util.unflatten_dict(tensors, sep="/"))


def convert_to_state_dict(weights):
    tensors = {name: x for name, x in weights.tensors().items() if "/refinement/" not in name}
    return {key: x.copy() for key, x in TRANSFORMERS_MAPPING.to_torch(tensors).items()}


def create_reference_model(weights):
    """Returns transformers' model with the settings and tensors of `weights`."""
    import torch
    import transformers

    side, dimensions = weights.model.network.side, SIZES[weights.model.network.size]
    widths, grid = [dimensions.encoder_width << stage for stage in range(4)], side // 16
    backbone = transformers.Sam2HieraDetConfig(
        hidden_size=dimensions.encoder_width,
        embed_dim_per_stage=widths,
        num_attention_heads_per_stage=[dimensions.heads << stage for stage in range(4)],
        blocks_per_stage=list(dimensions.blocks),
        window_size_per_stage=list(dimensions.windows),
        global_attention_blocks=list(dimensions.global_blocks),
        window_positional_embedding_background_size=[dimensions.position_side] * 2,
    )
    config = transformers.Sam2VideoConfig(
        image_size=side,
        vision_config=transformers.Sam2VisionConfig(
            backbone_config=backbone,
            backbone_channel_list=widths[::-1],
            backbone_feature_sizes=[[grid * factor] * 2 for factor in (4, 2, 1)],
            fpn_hidden_size=dimensions.width,
        ),
        prompt_encoder_config={"hidden_size": dimensions.width, "image_size": side},
        mask_decoder_config={
            "hidden_size": dimensions.width,
            "mlp_dim": 8 * dimensions.width,
            "iou_head_hidden_dim": dimensions.width,
        },
        memory_attention_hidden_size=dimensions.width,
        memory_attention_num_layers=dimensions.memory_layers,
        memory_attention_feed_forward_hidden_size=8 * dimensions.width,
        memory_attention_rope_feat_sizes=[grid, grid],
        memory_encoder_hidden_size=dimensions.width,
        mask_downsampler_embed_dim=dimensions.width,
        memory_fuser_embed_dim=dimensions.width,
        memory_fuser_intermediate_dim=4 * dimensions.width,
    )
    model = transformers.Sam2VideoModel(config).eval()
    state = {key: torch.tensor(x) for key, x in convert_to_state_dict(weights).items()}
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    use_single_mask_pointer(model)
    return model


def use_single_mask_pointer(model):
    """Unlike transformers, Meta's code takes an input mask's pointer from the single mask."""
    forward = model._single_frame_forward
    model._single_frame_forward = functools.partial(forward, multimask_output=False)
    return model


def convert_to_pixel_values(image):
    import torch

    return torch.tensor(normalize_image(image / np.float32(255))).permute(2, 0, 1)


def track_with_reference_model(model, frames, masks_by_index):
    """Returns logits [frame, object, y / 4, x / 4]. Each frame's masks are bool [object, y, x]."""
    import torch
    from transformers.models.sam2_video.modeling_sam2_video import Sam2VideoInferenceSession

    session, logits = Sam2VideoInferenceSession(dtype=torch.float32), []
    with torch.inference_mode():
        for index, frame in enumerate(frames):
            for object_id, mask in enumerate(masks_by_index.get(index, ())):
                mask = torch.as_tensor(mask)[None, None]
                session.add_mask_inputs(session.obj_id_to_idx(object_id), index, mask)
                session.obj_with_new_inputs.append(object_id)
            output = model(session, frame=convert_to_pixel_values(frame))
            logits.append(output.pred_masks[:, 0].numpy())
    return np.stack(logits)


def compute_tracking_reference(is_present):
    """Returns logits [frame, object, y, x] of the frames that have no input mask.

    "coarse" is the decoder's output, and "final" is upsampled after the presence test.
    """
    import torch

    model, decoder_logits = create_reference_model(make_tracking_weights(is_present)), []
    model.mask_decoder.register_forward_hook(
        lambda _, __, out: decoder_logits.append(out[0][0, 0, out[1].argmax()].numpy())
    )
    masks = {i: [GROUND_TRUTH[i] == 1, GROUND_TRUTH[i] == 2] for i in INPUT_MASK_INDICES}
    gated = track_with_reference_model(model, FRAMES, masks)
    final = torch.nn.functional.interpolate(torch.tensor(gated), scale_factor=4, mode="bilinear")
    outputs = {"coarse": np.reshape(decoder_logits, gated.shape), "final": final.numpy()}
    return {name: np.delete(x, INPUT_MASK_INDICES, 0) for name, x in outputs.items()}


def compute_prompt_reference(prompt_name):
    """Returns the logits [side, side] for one of `POINT_PROMPTS`."""
    import torch

    weights = make_prompt_weights()
    model, side = create_reference_model(weights), weights.model.network.side
    model.prompt_encoder.shared_embedding = model.shared_image_embedding  # equal as published
    model.mask_decoder.dynamic_multimask_via_stability = False
    coords, labels = POINT_PROMPTS[prompt_name]
    image = np.asarray(Image.fromarray(PROMPT_FRAME).resize((side, side), Image.BILINEAR))
    points = torch.tensor(coords) / torch.tensor(PROMPT_FRAME.shape[1::-1]) * side - 0.5
    with torch.inference_mode():
        output = model._single_frame_forward(
            pixel_values=convert_to_pixel_values(image)[None],
            input_points=points[None, None],
            input_labels=torch.tensor(labels)[None, None],
            multimask_output=len(labels) == 1,
        )
    return output.high_res_masks.reshape(side, side).numpy()


def write_reference():
    outputs = {f"prompt/{name}": compute_prompt_reference(name) for name in POINT_PROMPTS}
    for case in ("present", "absent"):
        outputs |= {
            f"{case}/{k}": x for k, x in compute_tracking_reference(case == "present").items()
        }
    np.savez_compressed(REFERENCE_PATH, **{k: subsample_logits(x) for k, x in outputs.items()})


if __name__ == "__main__":
    write_reference()
