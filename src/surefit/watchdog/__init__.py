"""Tells a stall from slow work. The launcher uses it on the script, and `enable()` on its own process."""
