"""Fused recurrent layers: Keras layer -> Recurrence -> plan -> kernel -> verdict.

Shape letters, here and in the kernels: B rows, T steps, F input features, H units, G gates.
"""
