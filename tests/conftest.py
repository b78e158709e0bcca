import importlib.util
import os
import signal
from functools import partial

import pytest
from hypothesis import HealthCheck, settings
from more_itertools import partition

from tests.support.workers import Workers, start_xla

# Set before gcsfs, s3fs or torch_xla is imported, so that none looks for a cloud metadata server.
os.environ.update(
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    TPU_SKIP_MDS_QUERY="1",
    PJRT_DEVICE="CPU",
    CPU_NUM_DEVICES="8",
)
# The last gcsfs for Python 3.10 would try gRPC on our HTTP servers for minutes, in each `open`.
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"

# A shell starts a background job with Ctrl-C ignored, and the workers would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.support.servers"]
pytest.register_assert_rewrite("tests.support.tensors", "tests.runs.support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests, and no others")


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("slow")
    others, chosen = partition(lambda item: bool(item.get_closest_marker("slow")) == wanted, items)
    config.hook.pytest_deselected(items=list(others))
    items[:] = chosen


def pytest_collection_finish(session):
    if any(item.get_closest_marker("xla") for item in session.items):
        from tests.support import xla

        xla.start_if_installed()


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and importlib.util.find_spec("torch_xla") is None:
        if os.environ.get("XLA_DCP_REQUIRE_XLA") == "1":
            pytest.fail("torch_xla must be installed on this platform")
        pytest.skip("torch_xla is not installed")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def workers():
    """Processes whose torch_xla, if they start it, runs SPMD."""
    pool = Workers(spawned=[1])
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def plain_xla_workers():
    """Processes whose torch_xla runs without SPMD."""
    pool = Workers(partial(start_xla, spmd=False))
    yield pool
    pool.close()


@pytest.fixture
def pod():
    """Hosts of a real multi-process torch_xla runtime: see `Pod`. Mark the test `xla`."""
    from tests.pod import plugin
    from tests.pod.hosts import Pod

    if reason := plugin.why_unavailable():
        (pytest.fail if os.environ.get("XLA_DCP_REQUIRE_ALL") == "1" else pytest.skip)(reason)
    return Pod()
