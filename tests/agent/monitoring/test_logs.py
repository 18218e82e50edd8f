import logging

from devlet.agent.monitoring.logs import TextFormatter
from devlet.platform.telemetry import about


def test_line_is_one_line_that_a_terminal_cannot_act_on_and_says_where_an_error_came_from():
    try:
        raise ValueError("two\nlines")
    except ValueError as error:
        failure = (ValueError, error, error.__traceback__)
    record = logging.LogRecord("x", logging.ERROR, "", 0, "serial \x1b[2J%s", ("\n",), failure)

    with about(driver="a.example.com", device="with space", claim=None):
        line = TextFormatter().format(record)

    assert line.isprintable()
    assert r'serial \x1b[2J\n driver=a.example.com device="with space" error=' in line
    assert "test_logs.py:" in line
