import gc
import importlib.metadata
import os
import tempfile

# Before JAX starts: four virtual devices, and no search for a TPU, which would ask a metadata server.
os.environ["JAX_PLATFORMS"] = os.environ.get("ODDGRID_TEST_PLATFORM", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
# The tests' models are tiny, so their time goes to tracing and compiling.
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones exit at this flag.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# TFDS reads this when it is imported, which is before any fixture runs.
os.environ["TFDS_DATA_DIR"] = (_TFDS := tempfile.TemporaryDirectory(prefix="tfds")).name

from pathlib import Path

import hypothesis
import jax
import pytest

gc.set_threshold(100_000, 50, 100)  # Tracing makes many objects, and a full collection walks over all that is imported.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_temp(tmp_path_factory):
    """Shared by the workers of one run of the tests."""
    root = tmp_path_factory.getbasetemp()
    return root.parent if "PYTEST_XDIST_WORKER" in os.environ else root


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory, shared_temp):
    os.environ["ODDGRID_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    compiled = shared_temp / "compiled"  # For the commands that the tests start, too.
    for key, value in {
        "jax_compilation_cache_dir": str(compiled),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }.items():
        jax.config.update(key, value)
        os.environ[key.upper()] = str(value)


@pytest.fixture(scope="module", autouse=True)
def _room_for_programs():
    """Compiled programs use up the 65,530 memory mappings that Linux allows, if one process runs all the tests."""
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("ODDGRID_SHARED", Path(__file__).parents[2] / "shared")) / "data"
    if not folder.is_dir():
        pytest.skip("the sample data is not redistributable; set ODDGRID_SHARED to its folder")
    return folder


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A Qwen3-VL with merged patches and DeepStack, and no weight left at a neutral value."""
    from tests.helpers import noisy_tiny

    return noisy_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    from oddgrid.vlm import open_pretrained

    return open_pretrained(tiny_folder)


@pytest.fixture
def server():
    from tests.endpoint import Server

    with Server() as server:
        yield server
        server.shutdown()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from tests.hub import serve_hub

    yield from serve_hub(tmp_path, monkeypatch)


def _forbid_skip(report):
    if os.environ.get("ODDGRID_NO_SKIPS") and report.skipped and "accelerator" not in str(report.longrepr):
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))
