"""Each test process gets a temporary folder of its own, so they do not wait for each other's turn."""

import os
import tempfile

_KEPT = []


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        _KEPT.append(tempfile.TemporaryDirectory(prefix="bf16lab-tests-", ignore_cleanup_errors=True))
        tempfile.tempdir = os.environ["TMPDIR"] = _KEPT[0].name
