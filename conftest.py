import os

import hypothesis
import pytest

pytest_plugins = ["pytester"]

# Seeded on CI, so that a failure there repeats. Elsewhere each run draws new examples.
hypothesis.settings.register_profile(
    "compnets", deadline=None, derandomize=bool(os.environ.get("CI")), max_examples=50
)
hypothesis.settings.load_profile("compnets")


@pytest.fixture(scope="session", autouse=True)
def _one_thread_a_worker():
    import torch

    torch.set_num_threads(1)
