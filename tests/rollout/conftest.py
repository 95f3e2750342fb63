from contextlib import closing

import pytest

from rollout.sandbox.pool import Sandbox


@pytest.fixture(scope="session")
def sandbox():
    with closing(Sandbox(processes=1)) as sandbox:
        yield sandbox
