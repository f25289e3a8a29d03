"""Shares the regulariser's pass with the denoising pass when only some samples are active.

A diffusers UNet's encoder runs once on the active samples, with tangents, and once on the others. The model
is then called on the whole batch with its encoder blocks answering from those two passes, so the decoder
runs once and a DDP wrapper sees one ordinary call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from isofast._torch import hooks_of
from isofast.patching import UNETS, current, runs_only
from isofast.regularizer._inputs import ModelInputs
from isofast.regularizer._model import UserModel
from isofast.regularizer._samples import Mask, merge


def encoder_blocks(model: UserModel, call: ModelInputs) -> list[nn.Module]:
    """The blocks whose outputs can be recorded and replayed: none unless the model is known to allow it."""
    core: Any = model.core
    unet = core.get_base_model() if hasattr(core, "get_base_model") else core  # as peft wraps it
    # As ControlNet and adapters do.
    adds_in_place = len(call.args) > 3 or any("residual" in name for name in call.kwargs)
    if type(unet) not in UNETS or model.features.module(core) is not unet.mid_block or adds_in_place:
        return []
    # A user's hook or processor must see the whole batch, once.
    encoder = [child for name, child in unet.named_children() if name not in ("up_blocks", "conv_out")]
    known = runs_only((module for child in encoder for module in child.modules()), "peft")
    before = [hook for root in (unet, core, model.wrapped) for hook in hooks_of(root)[1].values()]
    known = known and all(str(getattr(hook, "__module__", "")).startswith("isofast.") for hook in before)
    return [*unet.down_blocks, unet.mid_block] if known and model.features.output is None else []


def shared(
    model: UserModel,
    blocks: list[nn.Module],
    call: ModelInputs,
    mask: Mask,
    measure: Callable[[], Tensor],
    rest: ModelInputs | None,
) -> tuple[Any, Tensor]:
    """The model's output, and the result of `measure`, which runs the encoder on the masked samples.

    `rest` is the call on the others.
    """

    def record(outputs: list[Any], run: Callable[[], Any]) -> Any:
        outputs.append(run())
        return outputs[-1]

    def recording(work: Callable[[], Any]) -> tuple[Any, list[Any]]:
        outputs: list[Any] = []
        special = dict.fromkeys(map(id, blocks), partial(record, outputs))
        return current().but(special=special).run(work), outputs  # type: ignore[arg-type]

    measured, active = recording(measure)
    inactive = (
        rest and recording(partial(rest.call_model, partial(model.features.encode, model.core), rest.x))[1]
    )
    answers = zip(blocks, merge(mask, active, inactive), strict=True)
    replay = current().but(special={id(block): partial(lambda y, _: y, y) for block, y in answers})
    return replay.run(partial(call.call_model, model.wrapped, call.x)), measured
