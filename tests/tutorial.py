"""The tutorial's blocks, and the edits that it asks for."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def edit(project):
    """Change the driver and add the test, in what `devlet new radio` wrote."""
    driver = project / "radio_driver.py"
    for diff in blocks("diff"):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != other) for other in "+-")
        assert driver.read_text().count(old) == 1
        driver.write_text(driver.read_text().replace(old, new))
    [test] = blocks("python")
    with (project / "tests/test_driver.py").open("a") as tests:
        tests.write(f"\n\n{test}")
