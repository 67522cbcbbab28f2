import sys

import pytest

from tests.support.fake_cloud import FakeCloud


@pytest.fixture
def cloud(tmp_path):
    if sys.platform != "linux":
        pytest.skip("the fake workers need Linux, as real ones do")
    cloud = FakeCloud(tmp_path)
    yield cloud
    cloud.kill_workers()


@pytest.fixture
def ready_cloud(cloud):
    cloud.write_files(request="ACTIVE", node="READY")
    for home in cloud.homes:
        home.mkdir()
    return cloud


@pytest.fixture
def installed_cloud(ready_cloud):
    ready_cloud.run_script("install")
    return ready_cloud
