"""Four CPU devices for the sharding tests, quick compiling, and one compilation cache for all processes."""

import functools
import importlib
import os

import jax
import pytest
from jax._src import compiler  # XLA's flags would hold for the whole process

os.environ["MPLBACKEND"] = "Agg"
os.environ["SCIPY_ARRAY_API"] = "1"  # or scikit-learn skips one of its checks
jax.config.update("jax_num_cpu_devices", 4)

OPTIMISED = {"xla_cpu_parallel_codegen_split_count": 1}
if jax.__version__.startswith("0.10."):  # later ones have only the emitters that are slower to compile
    OPTIMISED["xla_cpu_use_fusion_emitters"] = False
QUICK = OPTIMISED | {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def pytest_addoption(parser):
    parser.addoption("--as-users-compile", action="store_true", help="every test with XLA's defaults: twice as long")


def pytest_configure(config):
    config.addinivalue_line("markers", "heavy: computes for longer than it compiles, so its code is optimised")
    config.addinivalue_line("markers", "as_users: compiles afresh with XLA's defaults, as users' programs do")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    for name, value in ("jax_compilation_cache_dir", folder), ("jax_persistent_cache_min_compile_time_secs", 0.2):
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)


@pytest.fixture(autouse=True)
def quick_compiling(request, monkeypatch):
    """Most tests are nearly all compiling. This cuts that to a fifth, for code that runs five times slower."""
    if request.config.option.as_users_compile:
        return
    if request.node.get_closest_marker("as_users"):
        return jax.clear_caches()
    usual, settings = compiler.get_compile_options, OPTIMISED if request.node.get_closest_marker("heavy") else QUICK

    def quick(*arguments, env_options_overrides=None, **options):
        return usual(*arguments, env_options_overrides=(env_options_overrides or {}) | settings, **options)

    monkeypatch.setattr(compiler, "get_compile_options", quick)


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
