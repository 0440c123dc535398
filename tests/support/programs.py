"""For tests that need a program which not every machine has."""

import os
import shutil

import pytest


def require(program):
    """The program's path. Without it the test is skipped, or fails when CI=true."""
    path = shutil.which(program)
    if path is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"{program} is not installed")
    return path
