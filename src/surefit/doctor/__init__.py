"""Examines the machine without starting a framework: collectors fill a `Snapshot`, and rules judge it."""
