"""Exact data parallelism, one package a backend."""
