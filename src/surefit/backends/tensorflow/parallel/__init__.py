"""Exact data parallelism on TensorFlow.

A step is traced once, on the whole batch and with no strategy, just as on one device. Its graph is then rewritten: each
operation of a layer that is proven to treat rows apart is copied to the devices, and so is its gradient. Everything
else stays as it was traced: random draws, effects, the loss, the metrics and the optimizer.
"""
