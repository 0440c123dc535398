import os

import pytest

# Not in a fixture: test modules import ONNX Runtime while they are collected.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="session", autouse=True)
def strop_home(tmp_path_factory):
    """One STROP_HOME for the whole run: the user's is untouched, and the runtime is built once."""
    home = tmp_path_factory.mktemp("strop-home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STROP_HOME", str(home))
        for name in ("STROP_NUM_THREADS", "TVM_NUM_THREADS", "OMP_NUM_THREADS"):
            patch.delenv(name, raising=False)
        yield home
