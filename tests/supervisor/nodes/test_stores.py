"""Both frameworks' key-value stores, as the agent serves them and connects to them."""

import sys

import pytest
from support import capture

# In a process of its own, since JAX's client aborts its process when the service goes.
USES_A_STORE = """
import importlib, os, sys
from surefit.protocol.agent import AgentConfig
from surefit.protocol.job import listen

backend = importlib.import_module(f"surefit.agent.on_{sys.argv[1]}")
listener = listen("127.0.0.1", 0)
config = AgentConfig(0, sys.argv[1], "127.0.0.1", listener.getsockname()[1], True, "name")
server = backend.start_store(config, listener)
one, other = backend.connect_store(config), backend.connect_store(config)

assert (one.get("key"), one.values("folder")) == (None, [])
for value in (b"old", b"\\xff new"):
    one.set("key", value)
    one.set_listed("folder", "one", value)
other.set_listed("folder", "other", b"a")
other.set_listed("folders", "other", b"elsewhere")
assert other.get("key") == b"\\xff new"
assert sorted(other.values("folder")) == [b"a", b"\\xff new"]
other.delete("key")
assert one.get("key") is None
os._exit(0)
"""


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_one_client_reads_what_another_wrote(backend):
    result = capture([sys.executable, "-c", USES_A_STORE, backend], timeout=120)
    assert result.returncode == 0, result.stderr
