"""Counts the launches, bytes and FLOPs of the GPU path, on a machine with or without a GPU.

    python -m bench.launches [WORKLOAD [BATCH]] [--detail] [--loss-only]

The model runs under bf16 autocast on CPU tensors with the Triton kernels selected. Kernels and large ops are
counted and not run. Each ATen call that computes counts as one launch, though a library may use more; bytes
are those of its tensor arguments and results. The optimizer is left out.

The bound gives each launch the longest of its bytes at 3 TB/s, its FLOPs at 800 TFLOP/s and 2 µs, which are
an H100's ceilings. It is not a timing, and the FLOPs of the Triton attention kernels are not in it.
"""

import argparse
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial, partialmethod
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry
from triton.runtime import JITFunction

import isofast
from bench import peers
from bench.harness import CONFIGS, build, build_inputs, features
from isofast.ops import _backend, _onednn
from isofast.ops._attention import blocked
from isofast.ops.pairs import constant
from isofast.patching import fusing
from isofast.regularizer import _analysis
from isofast.training import TrainConfig

BYTES_PER_SECOND, FLOPS_PER_SECOND, SECONDS_PER_LAUNCH = 3e12, 8e14, 2e-6
GROUPS = PRODUCTS, OTHER_ATEN, KERNELS, ATTENTION = (
    "products",
    "other ATen",
    "our kernels",
    "attention kernels",
)
DEFAULT_BATCH_SIZES = {"sd15": 4, "flux": 1}  # otherwise 32

NO_LAUNCH = ("promote_types", "empty", "new_empty", "_local_scalar", "_unsafe_view", "unsafe_split")
NO_LAUNCH += ("_efficientzero", "_has_same", "is_same_size", "is_set_to")
MAX_EXECUTED_ELEMENTS = 2**12  # smaller ops are run, since indices and masks steer the others


def list_tensors(tree):
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor)]


def allocate_results(op, args, kwargs):
    """Return the op's results with their shapes and layouts, and no values."""
    if op._schema.is_mutable:
        return kwargs.get("out", args[0]) if op._schema.returns else None
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
    shapes = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    images = [t for t in list_tensors(args) if t.ndim == 4 and not t.is_contiguous()]
    is_channels_last = "convolution" in op.__name__ and any(t.stride(1) == 1 for t in images)

    def allocate(t):
        layout = torch.channels_last if is_channels_last and t.ndim == 4 else torch.preserve_format
        return torch.empty_like(t, device="cpu", memory_format=layout)

    return tree_map_only(torch.Tensor, allocate, shapes)


def count_bytes(tree):
    tensors = {id(t): t for t in list_tensors(tree) if not t._is_zerotensor()}.values()
    return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)


class LaunchCounter(TorchDispatchMode):
    """`totals` maps (group, op name) to its launches, bytes, FLOPs and bound in seconds."""

    def __init__(self):
        super().__init__()
        self.totals = defaultdict(Counter)

    def record_launch(self, group, name, byte_count, flop_count=0):
        seconds = max(byte_count / BYTES_PER_SECOND, flop_count / FLOPS_PER_SECOND, SECONDS_PER_LAUNCH)
        self.totals[group, name].update(launches=1, bytes=byte_count, flops=flop_count, seconds=seconds)

    def record_batched_product(self, out, a, b, alpha, add):
        """In place of blocked attention's product, whose CPU form casts its operands."""
        byte_count = count_bytes((out, a, b)) + add * out.nbytes
        self.record_launch(PRODUCTS, "baddbmm", byte_count, 2 * out.numel() * a.shape[-1])

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.is_view or name.startswith(NO_LAUNCH):
            return op(*args, **kwargs)
        is_large = any(
            t.numel() > MAX_EXECUTED_ELEMENTS and t.is_floating_point() for t in list_tensors(args)
        )
        result = allocate_results(op, args, kwargs) if is_large else op(*args, **kwargs)
        # An op that updates a tensor both reads and writes it.
        is_update = op._schema.is_mutable and not name.startswith(("copy", "_foreach_copy", "zero", "fill"))
        byte_count = count_bytes((args, kwargs, result)) + is_update * count_bytes(result)
        if (count_flops := flop_registry.get(op.overloadpacket)) is None:
            self.record_launch(OTHER_ATEN, name, byte_count)
        else:
            self.record_launch(PRODUCTS, name, byte_count, count_flops(*args, out_val=result))
        return result


def record_triton_launch(kernel, counter, *args, grid, warmup, **kwargs):
    group = ATTENTION if "_attention" in kernel.fn.__module__ else KERNELS
    counter.record_launch(group, kernel.fn.__name__, count_bytes((args, kwargs)))


def count_steps(model, compute_loss, step_count):
    """Return `LaunchCounter.totals` for one of `step_count` steps, after as many that record the casts."""

    def select_backend(x):
        return "triton" if x.dtype in _backend.KERNEL_DTYPES else "plain"

    for _ in range(2):
        counter = LaunchCounter()
        replacements = [
            (JITFunction, "run", partialmethod(record_triton_launch, counter)),
            (blocked, "_matmul", counter.record_batched_product),
            (_backend, "select", select_backend),
            (_onednn, "serves", lambda x: False),
            (isofast.IsometryLoss, "validate_samples", lambda *_: None),  # both checks read values
            (_analysis, "check_derivatives", lambda *_: None),
        ]
        with ExitStack() as stack, counter:
            for replacement in replacements:
                stack.enter_context(mock.patch.object(*replacement))
            for _ in range(step_count):
                model.zero_grad()
                with torch.autocast("cpu", torch.bfloat16):
                    loss = compute_loss()
                loss.backward()
    return {
        key: Counter({k: v / step_count for k, v in total.items()}) for key, total in counter.totals.items()
    }


def create_forms(workload, batch_size):
    """Return the model, and by name each form of work as (a function for its loss, steps in its period)."""
    model = build(workload, "meta").to_empty(device="cpu").to(memory_format=torch.channels_last)
    (x, t, v), kwargs = build_inputs(workload, model, batch_size)
    if workload == "flux":  # whose weights are trained in bf16
        model, x = model.bfloat16(), x.bfloat16()
        kwargs = {
            name: value if name.endswith("_ids") else value.bfloat16() for name, value in kwargs.items()
        }
    create_loss = partial(isofast.IsometryLoss, model, gamma=0, features=features(model))

    def create_step(inactive_share=0.5, **options):
        """As the trainer takes it."""
        loss, casts = create_loss(**options), constant.Casts()
        active = torch.arange(batch_size) >= int(inactive_share * batch_size)

        def compute_loss():
            with fusing(casts):
                output, penalty = loss.with_output(x, timestep=t, active=active, **kwargs)
            return output.sample.square().mean() + penalty

        return compute_loss, options.get("every", 1)

    default = TrainConfig()
    return model, {
        "loss, isofast": (partial(create_loss(), x, timestep=t, **kwargs), 1),
        "loss, stock double backward": (partial(peers.double_backward, model, x, t, v, **kwargs), 1),
        "step, the trainer's default": create_step(max_samples=default.max_samples, every=default.every),
        "step, max_samples=2": create_step(max_samples=2),
        "step, all active samples": create_step(),
        "step without regularizer, isofast": create_step(inactive_share=1),
        "step without regularizer, stock": (lambda: model(x, timestep=t, **kwargs).sample.square().mean(), 1),
    }


def print_row(label, totals):
    total = sum(totals, Counter())
    sizes = f"{total['bytes'] / 2**20:11.0f}{total['flops'] / 1e9:9.0f}"
    print(f"{label:40}{total['launches']:9.0f}{sizes}{total['seconds'] * 1e3:11.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", nargs="?", default="cifar", choices=CONFIGS)
    parser.add_argument("batch", nargs="?", type=int)
    parser.add_argument("--detail", action="store_true", help="list each op")
    parser.add_argument("--loss-only", action="store_true", help="count only isofast's loss")
    args = parser.parse_args()
    model, forms = create_forms(args.workload, args.batch or DEFAULT_BATCH_SIZES.get(args.workload, 32))
    print(f"{'':40}{'launches':>9}{'MiB':>11}{'GFLOP':>9}{'bound, ms':>11}")
    for label, form in [*forms.items()][: 1 if args.loss_only else None]:
        totals = count_steps(model, *form)
        print_row(label, totals.values())
        for group in GROUPS:
            by_name = {name: total for (other, name), total in totals.items() if other == group}
            if by_name:
                print_row(f"    {group}", by_name.values())
            for name in sorted(by_name, key=lambda name: -by_name[name]["seconds"]) if args.detail else ():
                print_row(f"        {name}", [by_name[name]])


if __name__ == "__main__":
    main()
