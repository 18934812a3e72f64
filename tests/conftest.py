import gc
import os
import uuid

import azurite
import proxy as proxies
import pytest

from bench import seaweed

# Before JAX starts; child processes inherit it.
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# With only as many threads as devices, XLA can deadlock in a collective on a machine with few cores.
os.environ["PJRT_NPROC"] = "32"
os.environ.setdefault("KERAS_BACKEND", "jax")
# Tests run side by side, where threads that spin take each other's cores.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# Or each of the many child processes would compile midrun anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
# No test may reach a real account.
for variable in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[variable]
os.environ.update(seaweed.environment(9))

# These need a process of their own; see test_apart.py.
collect_ignore = ["apart"]

pytest.register_assert_rewrite("support")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"server", "azure_endpoint"} & set(item.fixturenames):
            item.add_marker("server")
    # The longest first, or one worker ends up alone with them. Those that need a server last: it takes a while to
    # start, and even when idle it keeps most of a core busy.
    items.sort(key=lambda item: (bool(item.get_closest_marker("server")), item.path.name != "test_examples.py"))


def pytest_collection_finish():
    gc.freeze()  # trainers collect at each start, which takes most of a second with all that has been imported


@pytest.fixture
def path(tmp_path):
    """A path that does not exist yet."""
    return tmp_path / "ckpt"


@pytest.fixture(scope="session")
def server():
    if seaweed.PROGRAM is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs SeaweedFS: put `weed` or micromamba on PATH")
    with seaweed.Server() as running:
        yield running


@pytest.fixture
def url(server, monkeypatch):
    """A prefix that holds nothing yet."""
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{seaweed.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def proxy(server, url, monkeypatch):
    with proxies.running(server.port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.server_port}")
        yield relay


@pytest.fixture(scope="session")
def azure_endpoint():
    if not azurite.PROGRAM.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Azurite: run `make azurite`")
    with azurite.running() as endpoint:
        yield endpoint


@pytest.fixture
def azure_url(azure_endpoint, monkeypatch):
    connection = f"AccountName={azurite.ACCOUNT};AccountKey={azurite.KEY};BlobEndpoint={azure_endpoint};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    return f"az://{azurite.CONTAINER}/{uuid.uuid4().hex}"


@pytest.fixture(params=["folder", *(pytest.param(name, marks=pytest.mark.server) for name in ("bucket", "azure"))])
def place(request):
    return str(request.getfixturevalue({"folder": "path", "bucket": "url", "azure": "azure_url"}[request.param]))


@pytest.fixture
def deterministic(monkeypatch):
    """torch's kernels give the same bits each time, also on a GPU."""
    import torch

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def compiles_once(tmp_path_factory, monkeypatch):
    """For child processes that each compile the same JAX programs."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "jax-cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
