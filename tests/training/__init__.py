import pytest

# Here, because tests of other directories import that module before this one's conftest is loaded.
pytest.register_assert_rewrite("tests.training.runs")
