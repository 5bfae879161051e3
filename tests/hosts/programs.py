"""The programs that only the tests of the deployment files need. `.ci/run` installs them all."""

import os
import shutil
import sys

import pytest

from .network import PATH

LINTERS = f"{sys.prefix}/linters/bin"  # a venv of linters.txt


def find_program(name):
    """Its path. Without it the test skips, unless `.ci/run` is what runs it."""
    if path := shutil.which(name, path=f"{PATH}:{LINTERS}"):
        return path
    give_up = pytest.fail if os.environ.get("KVBATON_TESTS_NEED_PROGRAMS") else pytest.skip
    return give_up(f"needs {name}, which .ci/run installs")
