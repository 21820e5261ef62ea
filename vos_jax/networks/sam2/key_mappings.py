"""The names of `sam2`'s tensors in the checkpoints of transformers and of Meta's own code."""

import functools
import re
from typing import Any

import numpy as np

from data_pipelines.errors import InputError
from vos_jax.networks.sam2.memory_encoder import ENTRY_WIDTH
from vos_jax.networks.sam2.sizes import SIZES
from vos_jax.networks.state_dict import StateDictMapping, Tensors, check_shapes

_IMAGE_ENCODER = (
    (r"^image_encoder\.neck_", "vision_encoder.neck.convs."),
    (r"^image_encoder", "vision_encoder.backbone"),
    (r"backbone\.patches", "backbone.patch_embed.projection"),
    (r"backbone\.positions", "backbone.pos_embed"),
    (r"backbone\.window_positions", "backbone.pos_embed_window"),
    (r"(backbone\.blocks_\d+)\.qkv", r"\1.attn.qkv"),
    (r"(backbone\.blocks_\d+)\.out", r"\1.attn.proj"),
    (r"\.shortcut", ".proj"),
)
_MEMORY_ATTENTION = (
    (r"among_cells_(\d+)\.norm", r"layers.\1.norm1"),
    (r"to_bank_(\d+)\.norm", r"layers.\1.norm2"),
    (r"feed_forward_(\d+)\.norm", r"layers.\1.norm3"),
    (r"among_cells_(\d+)", r"layers.\1.self_attn"),
    (r"to_bank_(\d+)", r"layers.\1.cross_attn_image"),
    (r"feed_forward_(\d+)\.mlp\.hidden_0", r"layers.\1.linear1"),
    (r"feed_forward_(\d+)\.mlp\.out", r"layers.\1.linear2"),
    (r"^memory_attention\.age_codes", "memory_temporal_positional_encoding"),
    (r"^memory_attention\.pointer_age", "temporal_positional_encoding_projection_layer"),
)
_MEMORY_ENCODER = (
    (r"^memory_projection", "memory_encoder.feature_projection"),
    (r"^memory_encoder\.occluded", "occlusion_spatial_embedding_parameter"),
    (r"^memory_encoder\.out", "memory_encoder.projection"),
    (r"\.shrink_(\d)", r".mask_downsampler.layers.\1.conv"),
    (r"\.norm_(\d)", r".mask_downsampler.layers.\1.norm"),
    (r"\.mask_out", ".mask_downsampler.final_conv"),
    (r"^memory_encoder\.blocks_", "memory_encoder.memory_fuser.layers."),
    (r"(fuser.*)mlp\.hidden_0", r"\1pointwise_conv1"),
    (r"(fuser.*)mlp\.out", r"\1pointwise_conv2"),
    (r"\.depthwise", ".depthwise_conv"),
    (r"\.gain$", ".scale"),
)
_DECODER = (
    (r"^prompt_encoder\.fourier", "shared_image_embedding.positional_embedding"),
    (r"^prompt_encoder\.shrink", "mask_downsample"),
    (r"^prompt_encoder\.(conv|norm)", r"prompt_encoder.mask_embed.\1"),
    (r"\.no_point$", ".not_a_point_embed.weight"),
    (r"\.no_mask$", ".no_mask_embed.weight"),
    (r"^marks$", "prompt_encoder.point_embed.weight"),
    (r"^no_memory$", "no_memory_embedding"),
    (r"^skip4", "mask_decoder.conv_s0"),
    (r"^skip8", "mask_decoder.conv_s1"),
    (r"^mask_decoder\.no_object", "no_object_pointer"),
    (r"^mask_decoder\.pointer", "object_pointer_proj"),
    (r"^mask_decoder\.blocks_", "mask_decoder.transformer.layers."),
    (r"^mask_decoder\.to_image", "mask_decoder.transformer.final_attn_token_to_image"),
    (r"^mask_decoder\.norm", "mask_decoder.transformer.layer_norm_final_attn"),
    (r"\.self_attention", ".self_attn"),
    (r"\.to_image", ".cross_attn_token_to_image"),
    (r"\.to_tokens", ".cross_attn_image_to_token"),
    (r"\.upscale_norm", ".upscale_layer_norm"),
    (r"\.upscale(\d)", r".upscale_conv\1"),
    (r"\.presence_token$", ".obj_score_token.weight"),
    (r"\.quality_token$", ".iou_token.weight"),
    (r"\.mask_tokens$", ".mask_tokens.weight"),
    (r"\.presence\.", ".pred_obj_score_head."),
    (r"\.quality\.", ".iou_prediction_head."),
    (r"\.filters_", ".output_hypernetworks_mlps."),
)
_ALL_MODULES = (
    (r"\.(q|k|v)(?:uery|ey|alue)\.", r".\1_proj."),
    (r"(attn\w*)\.out\.", r"\1.o_proj."),
    (r"\.out\.", ".proj_out."),
    (r"\.hidden_0", ".proj_in"),
    (r"\.hidden_1", ".layers.0"),
    (r"\.norm", ".layer_norm"),
    (r"\.blocks_", ".blocks."),
)

# Meta's keys, from those of transformers.
_META_RENAMES = (
    (r"^vision_encoder\.backbone", "image_encoder.trunk"),
    (r"^vision_encoder\.(neck\.convs\.\d)", r"image_encoder.\1.conv"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"^shared_image_embedding.*", "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"),
    *((rf"mask_embed\.conv{i + 1}", f"mask_downscaling.{3 * i}") for i in range(3)),
    *((rf"mask_embed\.layer_norm{i + 1}", f"mask_downscaling.{3 * i + 1}") for i in range(2)),
    *((rf"sampler\.layers\.{i}\.conv", f"sampler.encoder.{3 * i}") for i in range(4)),
    *((rf"sampler\.layers\.{i}\.layer_norm", f"sampler.encoder.{3 * i + 1}") for i in range(4)),
    (r"final_conv", "encoder.12"),
    (r"feature_projection", "pix_feat_proj"),
    (r"^memory_encoder\.projection", "memory_encoder.out_proj"),
    (r"memory_fuser", "fuser"),
    (r"depthwise_conv", "dwconv"),
    (r"pointwise_conv", "pwconv"),
    (r"\.scale$", ".gamma"),
    (r"upscale_conv1", "output_upscaling.0"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"upscale_conv2", "output_upscaling.3"),
    (r"\.layers\.0\.(weight|bias)$", r".layers.1.\1"),
    (r"\.proj_in", ".layers.0"),
    (r"\.mlp\.proj_out", ".mlp.layers.1"),
    (r"\.proj_out", ".layers.2"),
    (r"\.o_proj", ".out_proj"),
    (r"\.layer_norm", ".norm"),
    (r"^(mask_decoder|prompt_encoder)", r"sam_\1"),
    (r"^object_pointer_proj", "obj_ptr_proj"),
    (r"^no_object_pointer", "no_obj_ptr"),
    (r"^no_memory_embedding", "no_mem_embed"),
    (r"^memory_temporal_positional_encoding", "maskmem_tpos_enc"),
    (r"^temporal_positional_encoding_projection_layer", "obj_ptr_tpos_proj"),
    (r"^occlusion_spatial_embedding_parameter", "no_obj_embed_spatial"),
)
_TRANSFORMERS_RENAMES = (
    *_IMAGE_ENCODER,
    *_MEMORY_ATTENTION,
    *_MEMORY_ENCODER,
    *_DECODER,
    *_ALL_MODULES,
)


def _infer_size(state_dict: Tensors) -> dict[str, Any]:
    """Returns the `network.size` that has the image encoder's width and block count."""
    widths = [len(x) for key, x in state_dict.items() if re.search(r"patch_embed\.\w+\.bias", key)]
    block_indices = {match[1] for key in state_dict if (match := re.search(r"blocks\.(\d+)", key))}
    for name, size in SIZES.items():
        if widths == [size.encoder_width] and len(block_indices) == sum(size.blocks):
            return {"network.size": name}
    raise InputError(
        f"unknown layout: its image encoder, with {len(block_indices)} blocks and the patch "
        f"embedding widths {widths}, is not the Hiera of any network.size"
    )


def _get_width(state_dict: Tensors) -> int:
    return SIZES[_infer_size(state_dict)["network.size"]].width


def _add_version_2_1_tensors(occlusion_key: str, pointer_key: str, state_dict: Tensors) -> Tensors:
    """Adds zeros for the two embeddings that SAM 2.0 lacks, with which SAM 2.1 computes the same.

    Args:
      occlusion_key: the key of the embedding that is added to an absent object's entries.
      pointer_key: the name of the module that projects the object pointers' temporal encoding.
      state_dict: returned unchanged if it has either, so that a missing tensor is still an error.
    """
    shapes = {
        occlusion_key: (1, ENTRY_WIDTH),
        f"{pointer_key}.weight": (ENTRY_WIDTH, _get_width(state_dict)),
        f"{pointer_key}.bias": (ENTRY_WIDTH,),
    }
    if shapes.keys() & state_dict.keys():
        return state_dict
    return state_dict | {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}


def _normalize_meta_tensors(state_dict: Tensors) -> Tensors:
    """Also joins the embeddings of the four point labels, which are separate modules."""
    state_dict = _add_version_2_1_tensors("no_obj_embed_spatial", "obj_ptr_tpos_proj", state_dict)
    keys = [f"sam_prompt_encoder.point_embeddings.{label}.weight" for label in range(4)]
    check_shapes(state_dict, dict.fromkeys(keys, (1, _get_width(state_dict))))
    point_embeddings = np.concatenate([state_dict[key] for key in keys])
    return state_dict | {"sam_prompt_encoder.point_embed.weight": point_embeddings}


META_MAPPING = StateDictMapping(
    title="Meta's SAM 2 or SAM 2.1",
    signature_pattern=r"^image_encoder\.trunk\.",
    renames=(*_TRANSFORMERS_RENAMES, *_META_RENAMES),
    singleton_axes={
        "image_encoder.trunk.pos_embed": (0,),
        "image_encoder.trunk.pos_embed_window": (0,),
        "maskmem_tpos_enc": (1, 2),
        "no_obj_embed_spatial": (0,),
        "no_obj_ptr": (0,),
        "no_mem_embed": (0, 1),
        "sam_prompt_encoder.not_a_point_embed.weight": (0,),
        "sam_prompt_encoder.no_mask_embed.weight": (0,),
    },
    unused_pattern=r"^no_mem_|^sam_prompt_encoder\.point_embed",
    missing_modules=("refinement",),
    normalize_tensors=_normalize_meta_tensors,
    infer_settings=_infer_size,
)

TRANSFORMERS_MAPPING = StateDictMapping(
    title="transformers' Sam2VideoModel",
    signature_pattern=r"^vision_encoder\.backbone\.",
    renames=_TRANSFORMERS_RENAMES,
    singleton_axes={
        "vision_encoder.backbone.pos_embed": (0,),
        "vision_encoder.backbone.pos_embed_window": (0,),
        "memory_temporal_positional_encoding": (1, 2),
        "occlusion_spatial_embedding_parameter": (0,),
        "no_object_pointer": (0,),
        "no_memory_embedding": (0, 1),
        "prompt_encoder.not_a_point_embed.weight": (0,),
        "prompt_encoder.no_mask_embed.weight": (0,),
    },
    unused_pattern=r"^no_memory_|^prompt_encoder\.(point_embed|shared_embedding)\.",
    missing_modules=("refinement",),
    normalize_tensors=functools.partial(
        _add_version_2_1_tensors,
        "occlusion_spatial_embedding_parameter",
        "temporal_positional_encoding_projection_layer",
    ),
    infer_settings=_infer_size,
    alternatives=(META_MAPPING,),
)
