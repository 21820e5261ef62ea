import threading

import pytest

from vos_jax.evaluation.workers import StoppedError, run_workers


def test_idle_worker_takes_the_next_item():
    last_item_done = threading.Event()

    def process_item(worker, item, check_stop):
        if item == 0:
            assert last_item_done.wait(60)
        if item == 3:
            last_item_done.set()
        return item, worker

    items, workers = zip(*run_workers("ab", range(4), process_item), strict=True)
    assert items == (0, 1, 2, 3)
    assert workers[0] != workers[1] == workers[2] == workers[3]


def test_error_in_a_worker_stops_the_others():
    def process_item(worker, item, check_stop):
        while item == 0:
            check_stop()
        raise KeyError(item)

    with pytest.raises(KeyError, match="1"):
        run_workers("ab", range(5), process_item)


def test_stop_request_leaves_later_items_unprocessed():
    processed = []
    with pytest.raises(StoppedError):
        run_workers(
            "a", range(5), lambda _, item, __: processed.append(item), lambda: 1 in processed
        )
    assert processed == [0, 1]
