"""Walking an autograd graph."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes(tensors: Iterable[Tensor], stop: Container[Any] = ()) -> Iterator[Any]:
    """Each node that `tensors` depend on, down to and without those in `stop`. A leaf's has a `variable`."""
    seen: set[Any] = set()
    pending = [t.grad_fn for t in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node not in stop:
            seen.add(node)
            yield node
            pending.extend(child for child, _ in node.next_functions)
