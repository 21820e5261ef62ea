import gc

import pytest

from vos_jax.runtime.garbage_collection import pause_garbage_collection


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_restored_after_an_error(is_enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if is_enabled else gc.disable)()
    with pytest.raises(KeyError), pause_garbage_collection():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled() == is_enabled


@pytest.mark.parametrize("is_frozen", [True, False])
def test_only_the_objects_that_the_caller_froze_stay_frozen(is_frozen, request):
    request.addfinalizer(gc.freeze)  # as the `frozen_heap` fixture leaves it
    (gc.freeze if is_frozen else gc.unfreeze)()
    with pause_garbage_collection():
        new_objects = [[] for _ in range(60_000)]
    assert bool(gc.get_freeze_count()) == is_frozen
    assert any(x is new_objects for x in gc.get_objects())  # which omits frozen objects
