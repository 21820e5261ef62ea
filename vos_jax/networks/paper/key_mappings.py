"""The names of `paper`'s tensors in the authors' checkpoints and in torchvision's ResNet-50."""

from vos_jax.networks.state_dict import StateDictMapping

_BOTTLENECK = ((r"conv_shortcut", "downsample.0"), (r"bn_shortcut", "downsample.1"))
_STEM = ((r"\bstem\.", "conv1."), (r"\bstem_bn", "bn1"))

AUTHORS_MAPPING = StateDictMapping(
    title="an AFB-URR checkpoint",
    signature_pattern=r"^(encoder_[qm]|keyval_r4)\.",
    renames=(
        *_BOTTLENECK,
        *_STEM,
        *((rf"stages_{stage}_", f"res{stage + 2}.") for stage in range(3)),
        (r"^query_encoder", "encoder_q"),
        (r"^memory_encoder", "encoder_m"),
        (r"^mask_stem", "encoder_m.conv1_m"),
        (r"^others_stem", "encoder_m.conv1_o"),
        (r"^key\.", "keyval_r4.Key."),
        (r"^value\.", "keyval_r4.Value."),
        (r"fuse_\w+", "convFM"),
        (r"skip(\d)_block", r"RF\1.ResFS"),
        (r"skip(\d)", r"RF\1.convFS"),
        (r"block([23])", r"RF\1.ResMM"),
        (r"block4?", "ResMM"),
        (r"head\.conv", "pred2"),
        (r"^refinement\.", "decoder.local_"),
    ),
    second_half_pattern=r"fuse_(query|reference)",
    unused_pattern=r"num_batches_tracked$|^encoder_.\.(mean|std)$|^decoder\.local_",
)

TORCHVISION_MAPPING = StateDictMapping(  # for either of `paper`'s encoders
    title="torchvision's ResNet-50",
    signature_pattern=r"^layer1\.",
    renames=(
        *_BOTTLENECK,
        *_STEM,
        *((rf"stages_{stage}_", f"layer{stage + 1}.") for stage in range(3)),
        (r"^\w+_encoder\.", ""),
    ),
    unused_pattern=r"num_batches_tracked$|^layer4\.|^fc\.",
)
