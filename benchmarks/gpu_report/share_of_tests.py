"""A pytest plugin that runs one share of the tests, and keeps a journal of them. It stands in for pytest-xdist."""

import os
from pathlib import Path

import pytest
from journal import Journal

_JOURNAL = Journal(Path(os.environ["GPU_REPORT_JOURNAL"]))
_SHARE, _SHARES = map(int, os.environ["GPU_REPORT_SHARE"].split("/"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = items[_SHARE::_SHARES]
    _JOURNAL.add("collected", tests=[item.nodeid for item in items])


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _JOURNAL.add("test", name=report.nodeid, outcome="failed", reason=report.longreprtext)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        _JOURNAL.add("test", name=report.nodeid, outcome=report.outcome, reason=reason)
