import shutil

import pytest

from tests.core.ledger_files import SAMPLE


@pytest.fixture
def sample(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "ledger.db")
    return tmp_path
