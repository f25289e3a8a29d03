"""Reading the features h out of a model's forward pass."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from isofast._torch import tree_leaves
from isofast.patching._scope import Scope, current

FeatureChoice = str | None | tuple[str | None, Any] | Callable[..., Tensor]


class EndOfPass(BaseException):
    """Ends a forward pass at the features. Not an `Exception`, which the model might catch."""


class Features:
    """Where h is: a submodule's name or None for the model, perhaps with one of its outputs; or a function.

    An output is chosen by an index, a key, or a function of what the module returned. A function in place of
    the name is called with the model and its arguments, and returns h.
    """

    def __init__(self, choice: FeatureChoice) -> None:
        self.function = choice if callable(choice) else None
        self.name: Any
        if isinstance(choice, tuple | list) and len(choice) == 2:
            self.name, self.output = choice
        else:
            self.name, self.output = None if self.function else choice, None
        if not isinstance(self.name, str | None) or isinstance(choice, nn.Module):
            raise ValueError(
                "features must be a submodule's name, None, (name, output) or a function of the model and "
                f"its arguments, not {type(choice).__name__}"
            )

    def module(self, model: nn.Module) -> nn.Module:
        """Looked up on each call, since an adapter may have replaced the module."""
        try:
            module = model.get_submodule(self.name or "")
        except AttributeError:
            module = None
        if module is None or isinstance(module, nn.ModuleList | nn.ModuleDict):
            choices = (model if module is None else module).named_children()
            raise ValueError(
                f"features={self.name!r} names no callable submodule of {type(model).__name__} (choices "
                f"there: {', '.join(name for name, _ in choices) or 'none'}); features=None takes the "
                "model's own output"
            )
        return module

    def watch(self, model: nn.Module, scope: Scope, found: Callable[[Tensor], Any], go_on: bool) -> Any:
        """Make `scope` hand h to `found`, and return a function that calls a wrapper of `model` in it.

        With `go_on` that returns the model's output. Otherwise the pass ends at h.
        """
        if self.function is not None:
            return lambda _, *args, **kwargs: found(self.select_output(self.function(model, *args, **kwargs)))  # type: ignore[misc]
        module = self.module(model)
        called: list[bool] = []
        inner = scope.special.get(id(module), operator.call)

        def special(call: Callable[[], Any]) -> Any:
            output = inner(call)
            if not called:
                called.append(True)
                found(self.select_output(output))
                if not go_on:
                    raise EndOfPass
            return output

        def run(wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            try:
                output = wrapper(*args, **kwargs)
            except EndOfPass:
                return None
            if not called:
                raise ValueError(
                    f"features: the model's forward pass never called its {type(module).__name__}"
                )
            return output

        scope.special = scope.special | {id(module): special}
        return run

    def encode(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        found: list[Tensor] = []
        scope = current().but()
        run = self.watch(model, scope, found.append, go_on=False)
        scope.run(lambda: run(model, *args, **kwargs))
        return found[0]

    def with_output(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
        if self.function is not None:
            return model(*args, **kwargs), self.encode(model, *args, **kwargs)
        found: list[Tensor] = []
        scope = current().but()
        run = self.watch(model, scope, found.append, go_on=True)
        return scope.run(lambda: run(model, *args, **kwargs)), found[0]

    def select_output(self, output: Any) -> Tensor:
        """h, from what its module returned."""
        try:
            if self.output is not None:
                output = self.output(output) if callable(self.output) else output[self.output]
        except (LookupError, TypeError) as error:
            raise ValueError(f"features: {self.name!r} has no output {self.output!r}: {error}") from error
        if isinstance(output, Tensor):
            return output
        # A block's further lists, such as a UNet's skip connections, do not compete with its one tensor.
        parts = dict(enumerate(output)) if isinstance(output, tuple | list) else output
        found = (
            {k: v for k, v in parts.items() if isinstance(v, Tensor)} if isinstance(parts, Mapping) else {}
        )
        found = found or dict(enumerate(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)))
        found = {key: t for key, t in found.items() if t.is_floating_point()}
        if len(found) == 1:
            return found.popitem()[1]
        if not found:
            raise ValueError(f"features: {self.name or 'the model'!r} returned no float tensor")
        shapes = ", ".join(f"{key!r} of shape {tuple(t.shape)}" for key, t in found.items())
        raise ValueError(
            f"features={self.name!r} is ambiguous, since it returns {shapes}. Choose one, as in "
            f"features=({self.name!r}, {[*found][-1]!r}). SD3's and Flux's blocks return text, then the image"
        )


def encode(model: nn.Module, *args: Any, features: FeatureChoice = "mid_block", **kwargs: Any) -> Tensor:
    """Run `model(*args, **kwargs)` as far as its features, and return them."""
    return Features(features).encode(model, *args, **kwargs)
