"""The agent: a job's one process on each host that may import the framework for the launcher.

It decides nothing: it starts the script's processes and says how they ended, and it carries the nodes' statuses to and
from the framework's key-value store. `supervisor/nodes/peers.py` has its client.
`on_jax` and `on_torch` each have `start_store`, `connect_store` and `start`.
"""
