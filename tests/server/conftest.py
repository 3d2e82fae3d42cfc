from functools import partial
from types import SimpleNamespace

import pytest

from quantab_platform.server import create_app
from tests.support.collector import PATIENT, call, open_site, running


@pytest.fixture
def each_site(database_url):
    with open_site(database_url) as opened:
        yield opened


@pytest.fixture
def api(platform):
    """A server on the settable clock. `read` and `admin` call it with a key of that scope."""
    read_key, admin_key = (
        platform.keys.create(*each).secret for each in [("ci", "read"), ("deploy", "admin")]
    )
    with running(create_app(platform, PATIENT)) as url:
        read, admin = (partial(call, url, key=key) for key in (read_key, admin_key))
        yield SimpleNamespace(url=url, read=read, admin=admin, read_key=read_key, admin_key=admin_key)
