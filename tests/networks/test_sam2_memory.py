"""What `sam2` writes to the bank, and how it weights the entries."""

import jax
import numpy as np

from tests.helpers.tiny import make_tiny_weights
from vos_jax.bank import Bank
from vos_jax.networks.base import Memory, Prediction
from vos_jax.networks.sam2 import network as sam2
from vos_jax.networks.sam2.layers import Features
from vos_jax.networks.sam2.network import Sam2
from vos_jax.networks.sam2.thinning import compute_token_weights
from vos_jax.slots import Slots


def test_memory_masks_are_unrefined_and_compete_in_overlaps(monkeypatch):
    def return_mask(self, variables, method, features, mask, *present):
        return {"mask": mask} if method == "encode_memory" else np.zeros(256, np.float32)

    monkeypatch.setattr(sam2, "compute_color_histogram", lambda *_: np.float32(0))
    monkeypatch.setattr(Sam2, "run", return_mask)  # the entries become the input masks
    logits = np.float32([[[0, 0, 0]], [[9, 9, -9]], [[-9, 9, 9]]])
    prediction = Prediction(logits, None, {"pointer": np.zeros((2, 256)), "presence": np.ones(2)})
    features, all_true = Features(*[np.ones((1, 3, 3), np.float32)] * 6), np.ones(2, bool)
    for compete, overlap_probability in ((False, 1), (True, 0.5)):
        network = Sam2(compete=compete, refine=False, thin=False, check_colours=False)
        memory = Memory(None, network.initial_state(2), np.int32(1), None)
        entries, _ = network.memorize({}, features, prediction, memory, Slots(all_true), ~all_true)
        np.testing.assert_allclose(
            entries["mask"],
            [[[1, overlap_probability, 0]], [[0, overlap_probability, 1]]],
            atol=1e-3,
        )

    details = prediction.details | {"logits": np.float32([[[9]], [[-9]]])}
    refined = Prediction(np.zeros((3, 4, 4), np.float32), None, details)
    entries, _ = Sam2(thin=False).memorize(
        {}, features, refined, memory, Slots(all_true), ~all_true
    )
    np.testing.assert_allclose(entries["mask"].mean((1, 2)), [1, 0], atol=1e-3)


def test_thinning_keeps_cells_near_the_object_and_a_cycling_quarter_of_the_others():
    masks, given = np.zeros((3, 256, 256), np.float32), np.array([False, False, True])
    masks[0, 70, 100] = 0.4  # in cell (4, 6)
    counts = np.stack(
        [compute_token_weights(masks, t, given).reshape(3, 16, 16) for t in range(5, 9)]
    )
    is_dense = np.zeros((3, 16, 16), bool)
    is_dense[0, 2:7, 4:9] = is_dense[2] = True
    np.testing.assert_array_equal(counts == 16, [is_dense] * 4)
    assert (counts.mean(0) == 16).all() and (counts[:, 1].sum((1, 2)) == 64**2).all()


def test_entry_with_weight_two_is_read_as_two_copies():
    weights, rng = make_tiny_weights("sam2"), np.random.default_rng(0)
    network, all_true = weights.model.network, np.ones(1, bool)
    tokens, embeddings = rng.standard_normal((1, 16, 64), "f"), rng.standard_normal((16, 128), "f")
    bank = Bank.from_frame(
        {"token": tokens, "count": np.ones((1, 16, 1), "f")}, 0, all_true, all_true
    )
    duplicated_bank = jax.tree.map(lambda x: x[:, np.r_[0:8, 0:8]], bank)
    half_bank = bank.replace(valid=np.arange(16)[None] < 8)
    weighted_bank = half_bank.replace(
        entries={"token": tokens, "count": np.full((1, 16, 1), 2, "f")}
    )
    pointers = network.initial_state(1)
    pointers = pointers.replace(vectors=pointers.vectors + 1, birth=0 * pointers.birth)

    @jax.jit
    def read_bank(bank):
        memory = Memory(bank, pointers, np.int32(1), weights.model.bank)
        method = lambda layers: layers.memory_attention(embeddings, memory, 0)[0]  # noqa: E731
        return network.layers.apply(weights.variables, method=method)

    np.testing.assert_allclose(read_bank(weighted_bank), read_bank(duplicated_bank), atol=1e-4)
    assert not np.allclose(read_bank(half_bank), read_bank(duplicated_bank), atol=1e-2)


def test_frame_that_only_caution_rejected_is_not_written():
    details = {"presence": np.float32([0.1, -3.5, -5, -0.5]), "needed": np.float32([4, 4, 4, 0])}
    entries = {"count": np.tile(np.float32([[4], [0]]), (4, 1, 1))}
    is_written = Sam2().keeps(entries, Prediction(None, None, details))
    assert is_written[:, 0].tolist() == [True, False, True, True] and not is_written[:, 1].any()
