import subprocess

import pytest


@pytest.fixture(scope="session")
def namespaces():
    ways = (["unshare", "-m", "true"], ["unshare", "-Urm", "true"])
    if all(subprocess.run(way, capture_output=True).returncode for way in ways):
        pytest.skip("this machine allows no mount namespace")
