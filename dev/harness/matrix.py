"""Runs the tests marked `matrix` or `gates` on each set-up in turn, and ends with a table."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from dev.harness.image import CHECKOUT
from dev.harness.setups import CONTAINERD, SETUPS, marks_of


def run(name: str, pytest_arguments: list[str], scratch: str) -> tuple[bool, str]:
    """Whether all passed, and pytest's last line."""
    print(f"== {name}", flush=True)
    chosen = ["-m", marks_of(name), "tests/node"]
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "-q", "-rfEs", "--color=no", *chosen, *pytest_arguments],
        cwd=CHECKOUT,
        # With CI set, a cluster that cannot start is a failure, where it would otherwise pass with every test skipped.
        env={"AGENT_ARCHIVE": str(Path(scratch, "agent.tar")), **os.environ, "SETUP": name, "CI": "true"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    ) as pytest:
        summary = ""
        for line in pytest.stdout or ():
            print(line, end="", flush=True)
            summary = line.strip() or summary
    return pytest.returncode == 0, summary


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dev.harness.matrix", description=__doc__, allow_abbrev=False)
    parser.epilog = "Other arguments go to pytest."
    parser.add_argument("--setups", default="", help=f"some of: {' '.join(SETUPS)}")
    options, pytest_arguments = parser.parse_known_args()
    names = options.setups.replace(",", " ").split() or list(SETUPS)
    if unknown := [name for name in names if name not in SETUPS]:
        parser.error(f"there is no set-up {unknown[0]!r}; choose from {', '.join(SETUPS)}")
    with tempfile.TemporaryDirectory(prefix="devlet-matrix-") as scratch:
        results = {name: run(name, pytest_arguments, scratch) for name in names}

    print(f"\n{'SET-UP':14}{'CONTAINERD':12}{'RESULT':8}TESTS")
    for name, (passed, summary) in results.items():
        print(f"{name:14}{CONTAINERD[SETUPS[name]['SUITE']]:12}{'ok' if passed else 'FAILED':8}{summary}")
    sys.exit(not all(passed for passed, _ in results.values()))


if __name__ == "__main__":
    main()
