"""Exact data parallelism: one package a backend, and here what they share."""
