"""Four CPU devices for the sharding tests, quick compiling, and one compilation cache for all processes."""

import functools
import importlib
import os

import jax
import pytest

os.environ["MPLBACKEND"] = "Agg"
os.environ["SCIPY_ARRAY_API"] = "1"  # or scikit-learn skips one of its checks
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption("--as-users-compile", action="store_true", help="with XLA's defaults; it takes twice as long")


def pytest_configure(config):
    config.addinivalue_line("markers", "heavy: computes for longer than it compiles, so its code is optimised")
    if not config.option.as_users_compile and jax.__version__.startswith("0.10."):  # an unknown flag ends the process
        os.environ.setdefault(
            "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        )


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    for name, value in ("jax_compilation_cache_dir", folder), ("jax_persistent_cache_min_compile_time_secs", 0.2):
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)


@pytest.fixture(autouse=True)
def quick_compiling(request, monkeypatch):
    """Most tests are nearly all compiling. This cuts that to a third, for code that runs five times slower."""
    quick = not (request.config.option.as_users_compile or request.node.get_closest_marker("heavy"))
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(quick))
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture
def load(tmp_path):
    return functools.partial(importlib.import_module("shops").load, tmp_path / "t.csv")  # once JAX is set up


@pytest.fixture
def strict():
    with jax.numpy_rank_promotion("raise"):
        yield
