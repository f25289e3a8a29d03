"""`compile=True`: the measurement and its gradient, traced once and compiled by Inductor.

Forward mode and the inner VJP leave only ordinary ops in a trace, so the loss stays written once. The trace
is cut in two where its backward pass begins, and the halves become one autograd node. All else, such as
pooling over ranks, DDP's hooks and float16's scale, then sees what it sees of an eager pass. Inductor's cache
on disk is keyed by the trace itself.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from isofast import _torch
from isofast.patching import current, nodes
from isofast.regularizer._check import compute_norm, compute_relative_error
from isofast.regularizer._executors import EagerExecutor, Executor
from isofast.regularizer._gradients import WeightAliases
from isofast.regularizer._request import Request
from isofast.regularizer._snapshot import ModelSnapshot

Flat = Callable[..., Sequence[Any]]


class TraceError(Exception):
    """The model does something that a replay would not repeat."""


def backend(module: fx.GraphModule, inputs: list[Tensor]) -> Flat:
    # With torch's own random kernels, a seed gives the dropout masks of an eager pass. The layouts
    # are chosen already, and the ops between the convolutions insist on them.
    return _torch.inductor(module, inputs, {"fallback_random": True, "layout_optimization": False})


class CompiledExecutor(Executor):
    """Runs a trace of `eager`, for requests like `request` on a model that stays as it is."""

    def __init__(
        self, eager: EagerExecutor, request: Request, snapshot: ModelSnapshot, tolerance: float
    ) -> None:
        def measure(*tensors: Tensor) -> Tensor:
            return eager.compute_statistics(request.replace_tensors(tensors), snapshot)

        super().__init__(eager.aliases)
        inputs = request.get_tensors()
        devices = list({t.device for t in inputs if t.is_cuda})
        leaves, aliases = [t.detach().requires_grad_(t.requires_grad) for t in inputs], WeightAliases()
        found: list[fx.Node] = []
        scope = current().but(lookup=aliases)
        kind = inputs[0].device.type
        # A cast that autocast had kept would enter the trace as a constant.
        fresh_casts = torch.autocast(
            kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False
        )
        # An eager pass finds the weights, and is the reference.
        with torch.random.fork_rng(devices), fresh_casts:
            expected = scope.run(lambda: measure(*leaves))
        weights = [node.variable for node in nodes([expected]) if hasattr(node, "variable")]
        others = [w for w in weights if id(w) not in aliases.weights]
        weights = [w for w in weights if id(w) in aliases.weights]
        if not all(w.is_set_to(leaves[0]) or any(w is leaf for leaf in leaves) for w in others):
            raise TraceError("it uses a tensor with a gradient that is neither its parameter nor an argument")
        sources = [*leaves, *weights]
        seed = 1 / expected.detach().abs().mean(1, keepdim=True).clamp(min=1e-20)
        seed, self.needs = seed.expand_as(expected).contiguous(), [t.requires_grad for t in sources]

        def gradients(measured: Tensor, tensors: Sequence[Tensor], seed: Tensor) -> Sequence[Any]:
            wanted = [t for t in tensors if t.requires_grad]
            with _torch.no_autocast():
                return torch.autograd.grad(measured, wanted, seed, allow_unused=True) if wanted else ()

        def joint(seed: Tensor, *tensors: Tensor) -> Sequence[Any]:
            measured = scope.run(lambda: measure(*tensors[: len(inputs)]))
            found.extend(get_proxy_mode().tracer.graph.nodes)  # type: ignore[union-attr]
            return measured, *gradients(measured, tensors, seed)

        reference = [expected.detach(), *gradients(expected, sources, seed)]
        with torch.random.fork_rng(devices), fresh_casts:
            traced = make_fx(joint)(seed, *sources)
        self.constants, forward, backward = _split(traced, {node.name for node in found})
        places = backward.graph.find_nodes(op="placeholder")[1 + len(sources) :]
        self.read_later = [t for t, place in zip(self.constants, places, strict=False) if place.users]
        self.weights = [aliases.weights[id(weight)] for weight in weights]

        # Each half is compiled for the tensors that it will meet, and then run on them as a check.
        with torch.no_grad(), _torch.no_autocast():
            given = [t.detach() for t in (*sources, *self.constants)]
            with torch.random.fork_rng(devices):
                self.forward = backend(forward, given)
            with torch.random.fork_rng(devices):
                measured, *saved = self.forward(*given)
                self.backward = backend(backward, [seed, *given, *saved])
                _compare([measured, *self.backward(seed, *given, *saved)], reference, tolerance)

    def compute_statistics(self, request: Request, snapshot: ModelSnapshot) -> Tensor:
        inputs, lookup = request.get_tensors(), current().lookup
        return _Node.apply(self, *inputs, *(w if lookup is None else lookup(None, w) for w in self.weights))  # type: ignore[arg-type]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compiled: CompiledExecutor, *tensors: Tensor) -> Tensor:
        with _torch.no_autocast(), _torch.below_autograd_ops():
            measured, *saved = compiled.forward(*tensors, *compiled.constants)
        ctx.compiled, ctx.count = compiled, len(tensors)
        ctx.save_for_backward(*compiled.read_later, *tensors, *saved)  # so that torch checks for writes
        return measured

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("with compile=True, the loss's gradient has no derivative")
        compiled, kept = ctx.compiled, ctx.saved_tensors[len(ctx.compiled.read_later) :]
        given, saved = kept[: ctx.count], kept[ctx.count :]
        with _torch.no_autocast(), _torch.below_autograd_ops():
            grads = iter(compiled.backward(grad.contiguous(), *given, *compiled.constants, *saved))
        return None, *(next(grads) if need else None for need in compiled.needs)


def _compare(actual: Sequence[Any], expected: Sequence[Any], tolerance: float) -> None:
    for part in slice(0, 1), slice(1, None):
        is_finite = compute_norm([t for t in expected[part] if t is not None]) < float("inf")
        if is_finite and not (error := compute_relative_error(actual[part], expected[part])) <= tolerance:
            raise TraceError(f"the compiled result is {error:.0%} from the eager one")


def _is_view(node: fx.Node) -> bool:
    node = node.args[0] if node.target is operator.getitem else node  # type: ignore[assignment]
    return bool(getattr(node.target, "is_view", False))


def _has_varying_shape(node: fx.Node) -> bool:
    if node.target is torch.ops.aten.index.Tensor:
        return any(used.meta["val"].dtype == torch.bool for used in node.args[1] if used is not None)  # type: ignore[union-attr]
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


def _split(traced: fx.GraphModule, first: set[str]) -> tuple[list[Tensor], fx.GraphModule, fx.GraphModule]:
    """The trace's other tensors, such as buffers, and its two halves. `first` names the first half's nodes.

    The halves are (*inputs, *others) → (measured, *saved) and (seed, *inputs, *others, *saved) → gradients.
    The second takes views again from what they view, so that nothing is saved twice.
    """
    graph = traced.graph
    seed, *inputs = graph.find_nodes(op="placeholder")
    measured, *grads = _torch.tree_leaves(graph.output_node().args[0], lambda value: value is None)
    constants: dict[int, tuple[Tensor, list[fx.Node]]] = {}
    for node in graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(traced)
        if not isinstance(value, Tensor):
            raise TraceError(f"it passes a {type(value).__name__} to an op")
        if value.grad_fn is not None:
            raise TraceError("it keeps a tensor from an earlier pass")
        if _torch.is_symbolic_zero(value):  # it has no memory for a kernel to read
            node.op, node.target = "call_function", torch.ops.aten.zeros.default
            node.args, node.kwargs = (list(value.shape),), {"dtype": value.dtype, "device": value.device}
        else:
            constants.setdefault(id(value), (value, []))[1].append(node)
    for node in graph.find_nodes(op="call_function", target=_torch.SYMBOLIC_ZEROS):
        node.target = torch.ops.aten.zeros.default
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or node.is_impure())
    calls = [node for node in graph.nodes if node.op == "call_function"]

    for node in calls:
        if _has_varying_shape(node):
            raise TraceError(f"the shape of a result of {node.target} depends on values")

    saved: dict[fx.Node, None] = {}
    views: set[fx.Node] = set()
    pending = [used for node in calls if node.name not in first for used in node.all_input_nodes]
    for node in pending:
        if node.name in first and node.op == "call_function" and node not in views:
            if _is_view(node):
                views.add(node)
                pending += node.all_input_nodes
            else:
                saved[node] = None

    def half(before: list[fx.Node], after: Any, body: list[fx.Node], outputs: list[Any]) -> fx.GraphModule:
        part, copies = fx.Graph(), {}
        groups = [*([node] for node in before), *(group for _, group in constants.values())]
        for i, group in enumerate([*groups, *([node] for node in after)]):
            copies.update(dict.fromkeys(group, part.placeholder(f"input_{i}")))
        for node in body:
            copies[node] = part.call_function(node.target, *fx.map_arg((node.args, node.kwargs), copies.get))  # type: ignore[arg-type, misc]
        part.output(tuple(fx.map_arg(outputs, copies.get)))  # type: ignore[arg-type]
        return fx.GraphModule({}, part)

    forward = half(inputs, (), [node for node in calls if node.name in first], [measured, *saved])
    backward = half([seed, *inputs], saved, [n for n in calls if n in views or n.name not in first], grads)
    return [value for value, _ in constants.values()], forward, backward
