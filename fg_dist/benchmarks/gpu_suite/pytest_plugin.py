"""A pytest plug-in that appends each test's outcome to a file immediately, so that a kill loses none."""

import json
import os
from pathlib import Path
from typing import Any

REPORT_VARIABLE = "FG_DIST_TEST_REPORT"


def pytest_configure(config: Any) -> None:
    if hasattr(config, "workerinput"):  # The controller of pytest-xdist gets every worker's reports.
        config.pluginmanager.unregister(name=__name__)


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        row = {"test": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 1)}
        with Path(os.environ[REPORT_VARIABLE]).open("a") as file:
            print(json.dumps(row | ({"traceback": report.longreprtext} if report.failed else {})), file=file)
