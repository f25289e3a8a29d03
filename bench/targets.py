"""The targets for an H100 in bf16. Each is a ratio of two benchmarks from one stage of `scripts/gpu-report`.

A new row is all it takes: its cases are run, in this order, and it gets a line in the report.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Target(NamedTuple):
    stage: str
    claim: str
    ours: Sequence[str]  # pytest's names of cases; the best of each side counts
    theirs: Sequence[str]  # if empty, `at_least` bounds our figure itself
    at_least: float | None = None  # theirs / ours
    at_most: float | None = None  # ours / theirs
    figure: str = "seconds"  # or "peak_mib"


def cases(test, *names):
    file, _, function = test.partition("::")
    return [f"bench/test_{file}.py::test_{function or file}[{name}]" for name in names]


def our_loss(work, graphs=(None,)):
    return cases("loss::isofast", *(f"{work}-{graph}-channels_last" for graph in graphs))


def stock_loss(work, *forms):
    layouts = ("contiguous", "channels_last")
    return cases("loss::stock", *(f"{work}-{form}-{layout}" for form in forms for layout in layouts))


def graphed_loss(work, *layouts):
    return cases("loss::stock_graphed", *(f"{work}-{layout}" for layout in layouts))


def step(work, *peers):
    return cases("step", *(f"{work}-{peer}" for peer in peers))


def sampling(work, peer):
    return cases("sampling", f"{work}-{peer}")


def attention(shape, work, peer):
    return cases("attention", f"{shape}-{work}-{peer}")


def norm(rule, method):
    return cases("norms::group_norm", f"8x128x256x256-{rule}-{method}")


LOSSES, STEPS, SAMPLES = ("cifar-128", "ddpm256-1"), ("cifar-128", "ddpm256-8"), ("cifar-1", "cifar-256")
STOCK = ("double_backward", "func")
LONG = ("1024x64", "4096x64")
UNETS = ("cifar-256", "ddpm256-256", "ldm-1024", "adm-256", "sd15-4096")
BOTH = "jvp_backward"

# fmt: off
TARGETS = [
    *(Target("drop-in loop", f"an eager loop with the README's line on cifar-{batch}, beside the loop alone",
             cases("drop_in", f"{batch}-isofast"), cases("drop_in", f"{batch}-None"), at_most=1.05)
      for batch in (32, 128)),
    *(Target("loss", f"loss on {w}, beside stock in a CUDA graph",
             our_loss(w), graphed_loss(w, "contiguous", "channels_last"), 2)
      for w in ("cifar-8", "cifar-128")),
    *(target for w in LOSSES for target in [
        Target("loss", f"loss on {w}, beside the authors'", our_loss(w), stock_loss(w, "authors"), 10),
        Target("loss", f"loss on {w}, beside the best eager form", our_loss(w), stock_loss(w, *STOCK), 2),
        Target("loss", f"memory of the loss on {w}, beside the leanest eager form",
               our_loss(w, [False]), stock_loss(w, *STOCK), at_most=0.5, figure="peak_mib"),
    ]),
    Target("loss", "eager loss on cifar-1, beside double backward",
           our_loss("cifar-1", [False]), stock_loss("cifar-1", "double_backward"), 1.5),
    *(Target("step", f"{label} on cifar-128, beside stock with no regulariser",
             step("cifar-128", peer), step("cifar-128", "stock", "stock-channels-last"), at_most=0.6)
      for label, peer in (("default step", "isofast"), ("step with max_samples=2", "isofast-2"))),
    *(Target("step", f"the paper's step on {w}, beside stock with no regulariser",
             step(w, "isofast-all"), step(w, "stock", "stock-channels-last"), at_most=0.8) for w in STEPS),
    *(target for w in ("sd15-2", "dit-xl-8", "flux-1") for target in [
        Target("other models", f"loss on {w}, beside the best stock form, eager or graphed", our_loss(w),
               cases("loss::stock", *(f"{w}-{form}-contiguous" for form in STOCK))
               + graphed_loss(w, "contiguous"), 2),
        Target("other models", f"loss on {w}, beside the authors'",
               our_loss(w), cases("loss::stock", f"{w}-authors-contiguous"), 10),
    ]),
    *(Target("other models", f"patched ordinary pass on {w}, beside stock",
             cases("patch", f"{w}-patched"), cases("patch", f"{w}-stock"), at_most=1.15)
      for w in ("cifar-1", "cifar-16", "cifar-128")),
    *(Target("sampling", f"sampling on {w}, beside eager diffusers",
             sampling(w, "isofast"), sampling(w, "eager"), 2) for w in SAMPLES),
    *(target for s in LONG for target in [
        Target("attention", f"attention's JVP with backward at {s}, beside math SDPA",
               attention(s, BOTH, "isofast"), attention(s, BOTH, "math_sdpa"), 3),
        Target("attention", f"the same at {s}, beside flash SDPA's forward and backward",
               attention(s, BOTH, "isofast"), attention(s, "backward", "fused_sdpa"), at_most=6),
        Target("attention", f"attention's JVP at {s}, beside jvp-flash-attention",
               attention(s, "jvp", "isofast"), attention(s, "jvp", "jvp_flash"), 2),
    ]),
    Target("attention", "attention's JVP with backward at 24 × 4096 × 128, beside math SDPA",
           attention("flux", BOTH, "isofast"), attention("flux", BOTH, "math_sdpa"), 4),
    Target("attention", "the same, in TFLOP/s of the minimum FLOPs",
           attention("flux", BOTH, "isofast"), [], 350, figure="min_tflop_per_s"),
    Target("attention", "the same, beside cuDNN's forward and backward",
           attention("flux", BOTH, "isofast"), attention("flux", "backward", "cudnn_sdpa"), at_most=6),
    Target("attention", "memory of attention's JVP with backward at 4096x64, beside math SDPA",
           attention("4096x64", BOTH, "isofast"), attention("4096x64", BOTH, "math_sdpa"),
           at_most=0.1, figure="peak_mib"),
    *(Target("attention", f"attention's JVP with backward at {s}, beside math SDPA",
             attention(s, BOTH, "isofast"), attention(s, BOTH, "math_sdpa"), 1) for s in UNETS),
    *(Target("GroupNorm", f"GroupNorm's {rule}, beside a copy of its bytes",
             norm(rule, "fused"), norm(rule, "copy"), 0.8)
      for rule in ("value", "vjp", "pair", "pair backward")),
    Target("PPL", "exact PPL in bf16 on cifar-128, beside the stock difference in float32",
           cases("ppl", "cifar-128-exact bf16"), cases("ppl", "cifar-128-stock difference fp32"), 3),
    Target("compiled peers", "sampling on cifar-1, beside compiled diffusers",
           sampling("cifar-1", "isofast"), sampling("cifar-1", "compiled"), 1),
    Target("compiled peers", "default step on cifar-128, beside compiled stock with no regulariser",
           step("cifar-128", "isofast"), step("cifar-128", "stock-compiled"), at_most=1.05),
    Target("compiled peers", "the paper's step on cifar-128, beside the same",
           step("cifar-128", "isofast-all"), step("cifar-128", "stock-compiled"), at_most=1.3),
    Target("compiled peers", "loss on cifar-128, beside compiled torch.func",
           our_loss("cifar-128"), cases("loss::stock_compiled", "cifar-128"), 2),
    *(Target("text", f"guided sampling on {w}, beside diffusers",
             cases("text::guided_sampling", f"{w}-isofast"),
             cases("text::guided_sampling", f"{w}-diffusers"), 1) for w in ("sd15-1", "sdxl-1")),
    *(Target("text", f"the default LoRA step on sd15-8, beside {label}",
             cases("text::lora_step", "sd15-8-isofast"),
             cases("text::lora_step", f"sd15-8-{peer}"), at_most=1.15)
      for label, peer in (("no regulariser", "isofast-unregularised"), ("diffusers", "diffusers"))),
    Target("compiled loss", "compiled loss on cifar-1, beside compiled torch.func",
           cases("loss::isofast_compiled", "cifar-1"), cases("loss::stock_compiled", "cifar-1"), 2),
]
# fmt: on


def cases_of(stage):
    return list(dict.fromkeys(case for t in TARGETS if t.stage == stage for case in (*t.ours, *t.theirs)))
