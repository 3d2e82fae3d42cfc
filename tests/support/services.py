import os

import pytest


def require(present, what):
    """Skip visibly without a program that the test needs. CI sets the variable, and fails instead."""
    if present:
        return
    if os.environ.get("QUANTAB_REQUIRE_SERVICES") == "1":
        pytest.fail(f"{what} is not installed")
    pytest.skip(f"{what} is not installed")
