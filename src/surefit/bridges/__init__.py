"""Calls a compiled kernel on a framework's arrays, whichever device it was compiled for."""
