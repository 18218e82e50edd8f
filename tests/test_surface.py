"""The public surface only grows, and only on purpose."""

import subprocess

import pytest

import surface


def test_code_has_the_surface_that_is_recorded():
    now, recorded = surface.of_the_code(), surface.recorded()
    if recorded - now:
        pytest.fail(surface.broken(recorded - now), pytrace=False)
    assert sorted(now - recorded) == [], "this would be public for good; if it should be, run 'make surface'"


def test_no_line_of_main_has_left_the_file():
    for branch in ("main", "origin/main"):
        command = ["git", "show", f"{branch}:./{surface.FILE.name}"]
        shown = subprocess.run(command, cwd=surface.FILE.parent, capture_output=True, text=True)
        if gone := set(shown.stdout.splitlines()) - surface.recorded():
            pytest.fail(surface.broken(gone), pytrace=False)
