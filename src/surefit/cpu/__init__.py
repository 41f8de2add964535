"""Compiles C++ for this machine's processor, and runs it on the framework's threads."""
