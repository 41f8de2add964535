"""Runs the script in several processes, on one host or on many. docs/hosts.md describes it.

A node is one `surefit run`. Each posts notes about its processes; node 0 alone judges them, and the others follow its
verdict. A job on one host is a node 0 with no others.
"""
