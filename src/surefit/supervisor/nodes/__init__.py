"""Runs the script in several processes, on one host or on many. docs/hosts.md describes it.

A node is one `surefit run`. Each publishes the status of its processes; node 0 alone decides how the job has ended, and
the others follow its verdict. A job on one host is a node 0 with no others.
"""
