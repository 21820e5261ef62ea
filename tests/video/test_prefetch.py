import threading

import pytest

from data_pipelines.prefetch import map_in_threads, open_async_writer, prefetch_items


def test_order_is_kept_and_buffers_are_bounded():
    read_items, written_items = [], []
    items = (read_items.append(number) or number for number in range(200))
    with open_async_writer() as submit:
        for item in prefetch_items(map_in_threads(abs, items, thread_count=2)):
            submit(written_items.append, item)
            assert len(read_items) - len(written_items) < 13
    assert written_items == list(range(200))


def test_map_runs_calls_concurrently():
    barrier = threading.Barrier(2, timeout=60)
    assert sorted(map_in_threads(lambda _: barrier.wait(), range(2), thread_count=2)) == [0, 1]


@pytest.mark.parametrize("is_raised_by_items", [False, True])
def test_map_raises_an_error_after_the_preceding_results(is_raised_by_items):
    texts, results = ["1", "2", "x", "4"], []
    with pytest.raises(ValueError, match="'x'"):
        results.extend(map_in_threads(int, map(int, texts) if is_raised_by_items else texts))
    assert results == [1, 2]


def test_error_of_the_last_write_is_raised(tmp_path):
    with pytest.raises(FileNotFoundError), open_async_writer() as submit:
        submit((tmp_path / "absent" / "a").write_bytes, b"")
