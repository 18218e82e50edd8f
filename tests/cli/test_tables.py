import sys

import pytest

from devlet.cli.tables import print_table


@pytest.fixture(autouse=True)
def _plain_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "30")


def test_columns_line_up_by_what_a_terminal_shows_and_one_long_cell_widens_only_its_row(capsys):
    rows = [["日本", "a"], ["\x1b[2J", "[red]b"], ["x" * 500, "c"], ["y", ""]]
    print_table("title", ["ID", "NOTE"], rows, ["warning\n"], ["note"])
    assert capsys.readouterr().out.splitlines() == [
        "title",
        "ID       NOTE",
        "日本     a",
        r"\x1b[2J  [red]b",
        "x" * 500 + "  c",
        "y",
        "note",
        r"! warning\n",
        "",
    ]


@pytest.mark.parametrize(("count", "is_folded"), [(2, True), (1000, False)])
def test_terminal_gets_long_cells_folded_only_in_a_short_table(capsys, monkeypatch, count, is_folded):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_table("title", ["ID", "NOTE"], [["a", "z" * 50]] * count, ["[red]warning"])
    out = capsys.readouterr().out
    assert (out.count("z"), "z" * 50 not in out) == (50 * count, is_folded)
    assert "\x1b[33m! [red]warning" in out
