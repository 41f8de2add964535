"""Finds the results of a call from which its other results are computed, such as the features of a Grad-CAM model.

The caller may take a gradient by one. So the way to the others must lead through the gathered tensor, and the layer
that makes it exposes it: it is gathered there, and cut again.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_Edge = tuple[Any, int]
"""A tensor's place in autograd's graph, which moves when it is changed in place."""


class Links:
    """Finds the results of a call from which its other results are computed, such as a Grad-CAM model's features.

    The caller may take a gradient by one. So the way to the others must lead through the gathered tensor, and the layer
    that makes it exposes it: it is gathered there, and cut again.
    """

    def __init__(self) -> None:
        self._makers: dict[_Edge, tuple[set[int], int] | None] = {}

    def note(self, operands: Sequence[Tensor], results: Sequence[Tensor], exposed: set[int]) -> None:
        """Records an inner call as it ends. It can't expose what it was given, or has itself computed on."""
        used = {*map(_edge, operands), *_feeding(results)}
        for position, edge in enumerate(map(_edge, results)):
            self._makers.setdefault(edge, None if edge in used else (exposed, position))

    def expose(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> int:
        """Counts the links of the outermost call, and adds those that it can to their makers' `exposed`."""
        makers, self._makers = self._makers, {}  # the graph would keep the trace's tensors alive
        links = _feeding(results) - {*map(_edge, operands)}
        for exposed, position in filter(None, map(makers.get, links)):
            exposed.add(position)
        return len(links)


def _edge(tensor: Tensor) -> _Edge:
    return tensor.grad_fn, tensor.output_nr


def _feeding(tensors: Sequence[Tensor]) -> set[_Edge]:
    edges = {_edge(tensor) for tensor in tensors if tensor.grad_fn}
    reached: set[_Edge] = set()
    waiting = [node for node, _ in edges] if len(edges) > 1 else []
    while waiting:
        new = {edge for edge in waiting.pop().next_functions if edge[0]} - reached
        reached |= new
        waiting += [node for node, _ in new]
    return edges & reached
