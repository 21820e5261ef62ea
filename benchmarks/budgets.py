"""Gives memory policies equal capacity, so that their scores are comparable."""

from vos_jax import Model

_FRAME_SIZE = 480, 854  # of DAVIS


def match_capacity(model: Model, reference_model: Model, object_count: int) -> Model:
    """Returns `model` with the capacity of `reference_model`, if its policy has a `budget`.

    Args:
      model: the model to adjust.
      reference_model: the same network, with the policy whose capacity is matched.
      object_count: the number of objects that share the budget.
    """
    if model.bank.budget is None:
        return model
    working_size = reference_model.network.working_size(_FRAME_SIZE)
    budget = object_count * reference_model.get_capacity(working_size, object_count)
    return model.override({"bank.budget": budget})
