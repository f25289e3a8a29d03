"""Gradient checkpointing that survives forward mode.

Torch recomputes a block after the dual level has closed, so without its tangents, and a double backward keeps
what it recomputed. Here the whole block becomes one pair op that saves only its inputs and their tangents,
and recomputes the rest for each derivative.

The block first runs as usual, which shows what it reads: its arguments, its closure and modules' weights. If
its graph leads anywhere else, the op could not give that gradient, and the graph is kept instead. That run is
on views of the arguments and weights, so that it also shows any second route to them.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from isofast import _torch
from isofast.ops.pairs import Dual, Rule, Saved, Tensors, call
from isofast.patching._graph import nodes
from isofast.patching._mode import copy_of, tangents_in
from isofast.patching._scope import current


def can_checkpoint() -> bool:
    return torch.is_grad_enabled() and _torch.transforms() in ([], ["Jvp"])


def checkpoint(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, with little kept for the backward pass."""
    if can_checkpoint():
        with _torch.no_torch_function():
            rule = _Recompute(function, args, kwargs)
            if rule.tensors:
                if (mode := current().mode) is not None:
                    mode.note_checkpoint()
                return rule.first_run(function, args, kwargs)
    return function(*args, **kwargs)


def _take_apart(function: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The values that `function` carries along, and a way to make it again from others."""
    if isinstance(function, partial):
        (inner, rebuild), args, keywords = _take_apart(function.func), function.args, function.keywords
        return (inner, args, keywords), lambda parts: partial(rebuild(parts[0]), *parts[1], **parts[2])
    if not isinstance(function, FunctionType) or not (function.__closure__ or function.__defaults__):
        return (), lambda _: function
    bare = copy_of(function, closure=tuple(CellType() for _ in function.__closure__ or ()))
    bare.__defaults__ = None

    def remake(parts: Any) -> Any:
        copy = copy_of(bare, closure=tuple(CellType(*content) for content in parts[0]))
        copy.__defaults__ = parts[1]
        return copy

    cells = [(cell.cell_contents,) if cell != CellType() else () for cell in function.__closure__ or ()]
    return (cells, function.__defaults__), remake


class _Recompute(Rule):
    """Its inputs are the tensors that the function is given or carries, then the weights that it reads."""

    order = 2

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        carried, self.remake = _take_apart(function)
        self.leaves, self.structure = _torch.tree_flatten((carried, args, kwargs))
        self.slots = [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)]
        self.tensors = [self.leaves[i] for i in self.slots]
        self.leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        self.scope = current().but(special={}, constant=False, checkpointing=False, on_call=None)
        self.weights: dict[int, Tensor] = {}  # by the id of the tensor that the module holds
        self.scales: dict[nn.Module, dict[str, Any]] = {}
        self.first: Dual | None = None

    def first_run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, self.device = current(), self.tensors[0].device.type
        self.autocast = torch.get_autocast_dtype(self.device), torch.is_autocast_enabled(self.device)
        self.random = self._random_state()

        def record(module: nn.Module, held: Any) -> Any:
            if isinstance(scaling := vars(module).get("scaling"), dict):
                self.scales[module] = dict(scaling)
            if id(held) not in self.weights:
                weight = self._looked_up(module, held)
                with _torch.no_torch_function():
                    if (view := _view(weight)) is weight:
                        return weight
                self.weights[id(held)] = view
            return self.weights[id(held)]

        sharded_modules: list[nn.Module] = []

        def record_call(module: nn.Module) -> None:
            if _is_sharded(module):
                sharded_modules.append(module)
            if outer.on_call is not None:
                outer.on_call(module)

        args, kwargs = tuple(map(_view, args)), {name: _view(value) for name, value in kwargs.items()}
        leaves = _torch.tree_leaves((_take_apart(function)[0], args, kwargs))
        self.tensors = [leaves[i] for i in self.slots]

        def run() -> Any:
            # Casts that autocast has kept from before would lie outside the block.
            with _torch.torch_function(), torch.autocast(self.device, *self.autocast, cache_enabled=False):
                return function(*args, **kwargs)

        start, versions = _torch.next_sequence_number(), list(map(_version, self.tensors))
        inner = self.scope.but(special=outer.special, lookup=record, on_call=record_call, constant=False)
        output = inner.run(run)
        if sharded_modules:
            # FSDP gathers weights and reduces gradients in hooks on this graph, which the op would replace.
            warnings.warn(
                "second_order keeps the activations of a checkpoint that calls an FSDP module. To save that "
                "memory, put the checkpoint inside the sharded module: apply checkpoint_wrapper first",
                stacklevel=1,
            )
            return output
        random = _torch.is_traced() and self._has_drawn()  # a trace would not record the state being put back
        inputs, self.tensors = [*self.tensors, *self.weights.values()], []
        self.weights = dict.fromkeys(self.weights)  # type: ignore[assignment]
        self.tags = [vars(t) for t in inputs]

        leaves, structure = _torch.tree_flatten(output)
        self.outputs = [i for i, t in enumerate(leaves) if isinstance(t, Tensor) and _tracked([t])]
        results = [leaves[i] for i in self.outputs]
        changed = list(map(_version, inputs[: len(versions)])) != versions
        changed |= outer.mode is not self.scope.mode
        if not results or random or changed or not _is_closed(results, inputs, start):
            return output
        pair = Dual.unpack(self._flatten(leaves))
        with _torch.outside_transforms():
            self.first = pair.map(lambda t: _torch.unwrapped(t).detach())
        flat = call(self, *inputs)
        parts = [flat] if len(results) == 1 else flat.split([t.numel() for t in results])
        for i, part, like in zip(self.outputs, parts, results, strict=True):
            leaves[i] = part if len(results) == 1 else part.view(like.shape).to(like.dtype, copy=True)
        return _torch.tree_unflatten(leaves, structure)

    def _looked_up(self, module: nn.Module, held: Tensor) -> Tensor:
        return held if self.scope.lookup is None else self.scope.lookup(module, held)

    def _random_state(self) -> tuple[Any, ...]:
        with _torch.outside_transforms():
            return torch.get_rng_state(), *get_device_states(*self.tensors)

    def _has_drawn(self) -> bool:
        before, now = ([state[0], *state[2]] for state in (self.random, self._random_state()))
        with _torch.no_tracing():
            return not all(map(torch.equal, before, now))

    def _flatten(self, leaves: list[Any]) -> Tensor:
        """A rule has one output, so several are laid end to end."""
        tensors = [leaves[i] for i in self.outputs]
        return tensors[0] if len(tensors) == 1 else torch.cat([t.flatten() for t in tensors])

    def definition(self, *inputs: Tensor) -> Tensor:
        for t, tags in zip(inputs, self.tags, strict=True):
            vars(t).update(tags)
        given = dict(zip(self.slots, inputs, strict=False))
        leaves = [given.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        carried, args, kwargs = _torch.tree_unflatten(leaves, self.structure)
        weights = dict(zip(self.weights, inputs[len(self.slots) :], strict=True))

        def lookup(module: nn.Module, held: Tensor) -> Tensor:
            return weights[id(held)] if id(held) in weights else self._looked_up(module, held)

        def run() -> Any:
            with _torch.torch_function(), torch.autocast(self.device, *self.autocast, cache_enabled=False):
                return self.remake(carried)(*args, **kwargs)

        cpu_state, devices, device_states = self.random
        # diffusers applies a LoRA scale for the length of the forward pass only.
        scales = {layer: vars(layer)["scaling"] for layer in self.scales}
        try:
            for layer, scaling in self.scales.items():
                vars(layer)["scaling"] = scaling
            with torch.random.fork_rng(devices, device_type=self.device), torch.enable_grad():
                torch.set_rng_state(cpu_state)  # so that dropout repeats its masks
                set_device_states(devices, device_states, device_type=self.device)
                output = self.scope.but(lookup=lookup, constant=False).run(run)
                return self._flatten(_torch.tree_leaves(output))
        finally:
            for layer, scaling in scales.items():
                vars(layer)["scaling"] = scaling

    def _pair(self, inputs: Any, tangents: Tensors | None) -> Dual:
        if tangents is None:
            return Dual(self.definition(*inputs))

        def run() -> Dual:
            _torch.set_forward_grad_enabled(True)
            pairs = (Dual(*pair).pack() for pair in zip(inputs, tangents, strict=True))
            y = Dual.unpack(self.definition(*pairs))
            return y if y.tangent is not None else Dual(y.primal, torch.zeros_like(y.primal))

        return current().but().run_forward_mode(run, share=True)

    def forward(self, inputs: Any, tangents: Tensors | None, primal: bool) -> tuple[Any, Any, Saved]:
        pair, self.first = self.first, None
        if pair is None:
            inputs, tangents = (
                [t if t is None else t.detach() for t in ts or ()] for ts in (inputs, tangents)
            )
            pair = self._pair(inputs, tangents or None).map(Tensor.detach)
        return *pair, ()

    def backward(
        self,
        inputs: Any,
        tangents: Tensors | None,
        saved: Saved,
        grad: Any,
        grad_dot: Any,
        needs: Sequence[bool],
    ) -> Tensors:
        tensors = zip([*inputs, *(tangents or ())], needs, strict=True)
        leaves: Any = [t if t is None else t.detach().requires_grad_(need) for t, need in tensors]
        start = _torch.next_sequence_number()
        with torch.enable_grad():
            pair = self._pair(leaves[: len(inputs)], leaves[len(inputs) :] or None)
        ends = zip(pair, (grad, grad_dot), strict=True)
        live = {y: g for y, g in ends if y is not None and y.requires_grad and g is not None}
        if not live:
            return [None] * len(needs)
        wanted = [t for t, need in zip(leaves, needs, strict=True) if need]
        if not _is_closed(list(live), wanted, start):
            raise ValueError(
                "a checkpointed function reaches a tensor through an object as well as through its closure "
                "or a list, or does not repeat its first run. Pass that tensor to `checkpoint` directly"
            )
        grads = torch.autograd.grad(list(live), wanted, list(live.values()), allow_unused=True)
        separate = _unaliased(grads, list(live.values()))
        return [next(separate) if need else None for need in needs]


def _is_sharded(module: nn.Module) -> bool:
    return any(base.__name__ in ("FSDPModule", "FullyShardedDataParallel") for base in type(module).__mro__)


def _view(value: Any) -> Any:
    """Another name for a tensor that has a gradient or a tangent. Anything else is returned as it is."""
    if type(value) not in (Tensor, nn.Parameter) or not (_tracked([value]) or any(tangents_in(value))):
        return value
    with torch.enable_grad():
        view = value.view_as(value)
    vars(view).update(vars(value))
    return view


def _version(t: Tensor) -> int:
    return 0 if t.is_inference() else _torch.version(t)


def _tracked(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those of `tensors` and their tangents that autograd follows, from under any `torch.func` wrapper."""
    floats = [t for t in tensors if t.is_floating_point() or t.is_complex()]
    halves = [*floats, *(_torch.unpack_dual(t)[1] for t in floats)]
    return [plain for t in halves if t is not None and (plain := _torch.unwrapped(t)).requires_grad]


def _is_closed(results: list[Tensor], inputs: list[Tensor], start: int) -> bool:
    """Whether the graph of `results` was built since `start`, and on nothing but `inputs`."""
    known = _tracked(inputs)
    ids = set(map(id, known))
    ends = _tracked(results)
    if any(t.is_complex() or (t.grad_fn is None and id(t) not in ids) for t in ends):
        return False
    return all(
        id(node.variable) in ids if hasattr(node, "variable") else _torch.sequence_number(node) >= start
        for node in nodes(ends, stop={t.grad_fn for t in known})
    )


def _unaliased(grads: Tensors, taken: list[Tensor]) -> Iterator[Tensor | None]:
    """Terms of a sum get one gradient tensor. As two `.grad`s, it would be clipped or added to twice."""
    addresses = {t.data_ptr() for t in taken}
    for grad in grads:
        if grad is not None:
            grad = grad.clone() if grad.data_ptr() in addresses else grad
            addresses.add(grad.data_ptr())
        yield grad
