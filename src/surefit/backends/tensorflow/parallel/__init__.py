"""Exact data parallelism on TensorFlow.

The step stays one ordinary program, with no strategy. Within it, each layer call that is proven to treat rows apart is
cut by rows and placed on the devices. Everything else, the loss, metrics and optimizer included, sees the whole batch.
"""
