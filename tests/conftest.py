"""Four CPU devices for the sharding tests, quick compiling, and one compilation cache for all processes."""

import functools
import importlib
import os
from pathlib import Path
from unittest import mock

import jax
import pytest

os.environ["MPLBACKEND"] = "Agg"
os.environ["SCIPY_ARRAY_API"] = "1"  # or scikit-learn skips one of its checks
jax.config.update("jax_num_cpu_devices", 4)

QUICKER_EMITTERS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
MAPS, MOST_MAPS = Path("/proc/self/maps"), 25_000  # each kernel takes a few, and XLA aborts at Linux's limit of 65,530


def pytest_addoption(parser):
    parser.addoption("--as-users-compile", action="store_true", help="every test with XLA's defaults: twice as long")
    parser.addoption("--unpadded", action="store_true", help="scikit-learn's checks on their own shapes")


def pytest_configure(config):
    config.addinivalue_line("markers", "heavy: computes for longer than it compiles, so its code is optimised")
    config.addinivalue_line("markers", "as_users: left to `test_as_users`, whose process has XLA's defaults")
    if jax.__version__.startswith("0.10.") and not config.option.as_users_compile:  # later ones lack these emitters
        with mock.patch.dict(os.environ, XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} {QUICKER_EMITTERS}"):
            jax.numpy.ones(1) + 1  # XLA reads its flags once, so subprocesses needn't inherit them


def pytest_collection_modifyitems(config, items):
    if not config.option.as_users_compile:
        items[:] = [item for item in items if not item.get_closest_marker("as_users")]


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    for name, value in ("jax_compilation_cache_dir", folder), ("jax_persistent_cache_min_compile_time_secs", 0.2):
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)


@pytest.fixture(autouse=True)
def quick_compiling(request):
    """Most tests are nearly all compiling. JAX's own switch halves that, for code that runs five times slower."""
    is_optimised = request.config.option.as_users_compile or request.node.get_closest_marker("heavy")
    jax.config.update("jax_disable_most_optimizations", not is_optimised)


@pytest.fixture(autouse=True)
def room_to_compile():
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > MOST_MAPS:
        jax.clear_caches()


@pytest.fixture
def load(tmp_path):
    return functools.partial(importlib.import_module("shops").load, tmp_path / "t.csv")  # once JAX is set up


@pytest.fixture
def strict():
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
