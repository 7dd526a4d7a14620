import os
import signal

import jax
import numpy as np
import pytest
from real_data import real_data  # noqa: F401

# Otherwise the first xdist worker would reserve most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

jax.config.update("jax_num_cpu_devices", 4)  # for test_devices.py; all else runs on the first
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# A background job inherits a deaf ear for Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

_COMPILATIONS = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **details: (
        event.endswith("backend_compile_duration") and _COMPILATIONS.append(details.get("fun_name"))
    )
)


@pytest.fixture
def compilations():
    """The names of the programs that XLA compiles during the test; clear it to start counting."""
    _COMPILATIONS.clear()
    return _COMPILATIONS


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def _same_draws_in_any_order(request, monkeypatch):
    if hasattr(request.module, "RNG"):
        monkeypatch.setattr(request.module, "RNG", np.random.default_rng(1))


@pytest.fixture(scope="module", autouse=True)
def _forget_compiled_programs():
    # Thousands of live programs would exhaust the process's memory maps.
    yield
    jax.clear_caches()
