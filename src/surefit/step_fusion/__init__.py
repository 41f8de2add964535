"""Runs many small steps in one program where that pays, on any backend. docs/speed.md describes it."""
