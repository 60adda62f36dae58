"""Settings for the tests and for the examples in docstrings."""

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
