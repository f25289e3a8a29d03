"""Attention's four kernels on each path, against the definition in float64."""

import contextlib
import itertools
import math
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.attention_flops import compute_flop_ratio
from isofast.ops._attention import attend, blocked, flash, rule, stored_weights, tiling
from isofast.ops._attention.definition import definition
from isofast.ops._attention.layout import Problem
from isofast.ops._rule import Dual
from tests.support import DEVICE, TOLERANCE, backend, relative_error

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:overflow encountered"),
]  # numpy, on the way to −inf

PATHS = ["cpu", "wide", "flash"]
HALVES = [torch.float16, torch.bfloat16]
MASKS = [None, "bool", "additive", "padding", "queries", "lowest"]
SUBSETS = ["".join(names) for n in (1, 2, 3) for names in itertools.combinations("qkv", n)]


@dataclass
class Case:
    batch: int = 1
    heads: int = 2
    queries: int = 40
    keys: int = 77
    width: int = 16
    v_width: int | None = None
    tangents: str = "qkv"  # "": the value and its VJP
    cotangents: str = "both"  # or "tangent"
    mask: str | None = None
    causal: bool = False
    layout: str = "tokens"
    scale: float | None = None
    logits: float = 1.0  # their standard deviation
    tangent_size: float = 1.0
    cotangent_size: float = 1.0
    value_size: float = 1.0
    dtype: torch.dtype = torch.float32

    def tensor(self, length, width, size, device):
        b, h = self.batch, self.heads

        def draw(*shape):
            return (torch.randn(shape) * size).to(device, self.dtype)

        return {
            "heads": lambda: draw(b, h, length, width),
            "tokens": lambda: draw(b, length, h, 3 * width)[..., width : 2 * width].transpose(1, 2),
            "columns": lambda: draw(b, h, width, length).mT,
            "misaligned": lambda: draw(b, h, length, width + 3)[..., 1 : width + 1],
            "shared": lambda: draw(1, h, length, width).expand(b, -1, -1, -1),
        }[self.layout]()

    def draw_mask(self, device):
        if self.mask is None:
            return None
        shape = {
            "bool": (self.batch, self.heads, self.queries, self.keys),
            "padding": (self.batch, 1, 1, self.keys),
            "queries": (self.heads, self.queries, 1),
        }.get(self.mask, (self.queries, self.keys))
        visible = torch.rand(shape) < 0.7
        if shape[-2] > 2:
            visible[..., 1, :] = False
            visible[..., 2, :-1] = False  # a row whose first tiles are empty
        if self.mask == "additive":
            return torch.randn(shape[::-1]).T.masked_fill_(~visible, -math.inf).to(device, self.dtype)
        if self.mask == "lowest":
            return torch.where(visible, 0, torch.finfo(torch.float32).min).to(device)
        return visible.to(device)

    def draw(self, device):
        """Inputs, tangents, cotangents and the mask."""
        torch.manual_seed(0)
        v_width = self.v_width or self.width
        shapes = (self.queries, self.width), (self.keys, self.width), (self.keys, v_width)
        sizes = self.logits**0.5, self.logits**0.5, self.value_size
        inputs = [self.tensor(*shape, size, device) for shape, size in zip(shapes, sizes, strict=True)]
        tangents = [
            self.tensor(*shape, size * self.tangent_size, device) if name in self.tangents else None
            for name, shape, size in zip("qkv", shapes, sizes, strict=True)
        ]
        cotangents = [
            self.tensor(self.queries, v_width, self.cotangent_size, device) if present else None
            for present in (self.cotangents == "both" or not self.tangents, self.tangents)
        ]
        return inputs, tangents, cotangents, self.draw_mask(device)


def ours(case, inputs, tangents, mask):
    return attend(*map(Dual, inputs, tangents), mask, case.causal, case.scale)


def jvp(function, inputs, tangents):
    if all(t is None for t in tangents):
        return function(*inputs), None
    dots = [torch.zeros_like(x) if t is None else t for x, t in zip(inputs, tangents, strict=True)]
    return torch.func.jvp(function, tuple(x.contiguous() for x in inputs), tuple(dots))


def oracle(case, inputs, tangents, mask):
    scale = case.scale or case.width**-0.5
    return jvp(lambda *qkv: definition(*qkv, mask, case.causal, scale), inputs, tangents)


def stock(case, inputs, tangents, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return jvp(F.scaled_dot_product_attention, inputs, tangents)


def derivatives(function, case, data, dtype=None, wanted=range(6)):
    """By name: the value, its tangent, and the gradients of the `wanted` inputs and tangents."""
    inputs, tangents, cotangents, mask = data

    def cast(x):
        return x if x is None or dtype is None or x.dtype == torch.bool else x.to(dtype)

    leaves = [x if x is None else cast(x).detach() for x in (*inputs, *tangents)]
    asked = [i for i in wanted if leaves[i] is not None]
    for i in asked:
        leaves[i].requires_grad_()
    outputs = function(case, leaves[:3], leaves[3:], cast(mask))
    loss = sum((y * cast(g)).sum() for y, g in zip(outputs, cotangents, strict=True) if g is not None)
    grads = torch.autograd.grad(loss, [leaves[i] for i in asked], materialize_grads=True)
    names = [["dq", "dk", "dv", "dq_dot", "dk_dot", "dv_dot"][i] for i in asked]
    results = zip(["y", "y_dot", *names], [*outputs, *grads], strict=True)
    return {name: x for name, x in results if x is not None}


@contextlib.contextmanager
def path(name):
    """Take one path ("flash" where it fits the card), with results poisoned so that a missed write shows."""
    allocate, serves = rule.allocate, flash.serves

    def poisoned(*args):
        result = allocate(*args)
        return type(result)(*(x if x is None else x.fill_(math.nan) for x in result))

    with (
        backend("cpp" if name == "cpu" else "triton") as device,
        mock.patch.object(flash, "serves", lambda problem: name == "flash" and serves(problem)),
        mock.patch.object(rule, "allocate", poisoned),
    ):
        yield device


def check(name, case, wanted=range(6)):
    with path(name) as device:
        data = case.draw(device)
        actual = derivatives(ours, case, data, wanted=wanted)
    expected = derivatives(oracle, case, data, torch.float64, wanted)
    assert actual.keys() == expected.keys()
    for key, exact in expected.items():
        assert (actual[key].shape, actual[key].dtype) == (exact.shape, case.dtype)
        # Rounding a logit moves its weight by as much, and the results with it.
        tolerance = TOLERANCE[case.dtype] * max(1, case.logits / 10)
        if exact.abs().max() < 1e-12:  # such as dQ with one key, where terms of size 1 cancel
            assert actual[key].abs().max() < 10 * tolerance, key
        else:
            assert relative_error(actual[key], exact) < tolerance, key


def cases(lengths, widths):
    return st.builds(
        Case,
        batch=st.integers(1, 2),
        heads=st.integers(1, 3),
        queries=st.sampled_from(lengths),
        keys=st.sampled_from(lengths),
        width=st.sampled_from(widths),
        v_width=st.none() | st.sampled_from(widths),
        tangents=st.sampled_from(["qkv", "", "", *SUBSETS]),
        cotangents=st.sampled_from(["both", "tangent"]),
        mask=st.sampled_from(MASKS),
        causal=st.booleans(),
        layout=st.sampled_from(["tokens", "heads", "columns", "misaligned", "shared"]),
        scale=st.sampled_from([None, 0.1, -0.2]),
        dtype=st.sampled_from([torch.float32, torch.float32, *HALVES]),
    )


@pytest.mark.slow
@settings(max_examples=80)
@given(cases([77, 1, 16, 130, 300], [8, 5, 40, 160]))
def test_cpu_matches_float64(case):
    check("cpu", case)


@pytest.mark.slow
@settings(max_examples=15, phases=[Phase.generate])
@given(cases([33, 1, 16, 77], [160, 256, 512, 8]))
def test_wide_heads_match_float64(case):
    check("wide", case)


@pytest.mark.slow
@settings(max_examples=15, phases=[Phase.generate])
@given(cases([77, 1, 32, 64], [8, 5, 40, 64, 72, 104, 128, 160]))
def test_flash_matches_float64(case):
    check("flash", case)


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("tangents", SUBSETS)
def test_any_subset_of_tangents(name, tangents):
    for cotangents in ("both", "tangent"):
        check(name, Case(heads=1, queries=9, keys=20, tangents=tangents, cotangents=cotangents))


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("wanted", range(6))
def test_one_gradient_alone(name, wanted):
    check(name, Case(heads=1, queries=9, keys=20), [wanted])


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("mask", MASKS[1:])
def test_masks_with_rows_that_see_nothing(name, mask):
    check(name, Case(heads=1, queries=12, mask=mask))


@pytest.mark.slow
@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize(("queries", "keys"), [(150, 140), (20, 150)])
def test_causal_over_several_tiles(name, queries, keys):
    check(name, Case(heads=1, queries=queries, keys=keys, causal=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", PATHS)
def test_large_logits(name):
    check(name, Case(heads=1, logits=100))


@pytest.mark.parametrize(
    "case",
    [
        Case(heads=1, queries=1000, keys=1000, mask="additive", causal=True),
        Case(batch=3, heads=6, queries=200, keys=300, mask="bool"),  # a block holds half of a sample
        Case(batch=7, heads=2, queries=256, keys=160, width=40, mask="padding"),  # and here several samples
        Case(heads=1, queries=130, keys=4096, width=8),
    ],
)
def test_cpu_over_several_blocks(case):
    with mock.patch.object(torch, "get_num_threads", lambda: 1):
        check("cpu", case)


def test_wide_heads_over_several_blocks_of_rows_too_long_for_triton():
    check("wide", Case(heads=1, queries=140, keys=8200, width=8, dtype=torch.bfloat16))


def test_long_sequences_take_flash_and_wide_heads_matmuls():
    for width, expected in [
        (32, flash),
        (40, flash),
        (80, flash),
        (128, flash),
        (160, flash if tiling.card(torch.device(DEVICE)).arch == 90 else blocked),
        (256, blocked),
        (512, blocked),
    ]:
        case = Case(width=width, dtype=torch.bfloat16)
        with backend("triton") as device, mock.patch.object(expected, "forward", return_value=()) as forward:
            inputs, tangents, _, mask = case.draw(device)
            ours(case, inputs, tangents, mask)
        forward.assert_called_once()


def test_a_mask_too_large_for_32_bit_offsets_takes_matmuls():
    for length, served in [(46_000, True), (47_000, False)]:
        x = Dual(torch.empty(1, 1, 1, 64, dtype=torch.bfloat16, device=DEVICE).expand(1, 1, length, 64))
        mask = torch.empty(1, 1, length, length, device="meta")
        assert flash.serves(Problem(x, x, x, mask, False, 1.0)) == served


@contextlib.contextmanager
def force_plan(plan):
    """Run the backward by `plan`. The stored plan takes two heads at a time, in memory filled with NaN."""
    allocate = stored_weights.allocate_weights
    with (
        mock.patch.object(
            stored_weights, "allocate_weights", lambda *a: [x.fill_(math.nan) for x in allocate(*a)]
        ),
        mock.patch.object(tiling, "select_plan", lambda *_: plan),
        mock.patch.object(tiling, "count_stored_heads", lambda problem: 2),
    ):
        yield


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "options"),
    [
        ("fused", {"heads": 1}),
        ("stored", {"batch": 3, "heads": 1, "mask": "padding"}),
        ("stored", {"heads": 1, "queries": 130, "v_width": 16, "tangents": "k", "cotangents": "tangent"}),
    ],
)
def test_tuned_plans_match_float64(plan, options):
    with force_plan(plan):
        check("flash", Case(**{"queries": 20, "keys": 70, "width": 72, "dtype": torch.bfloat16} | options))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 24, 4096, 128), 4),
        ((1, 24, 4608, 128), 3),  # 4 heads would start a second wave of programs
        ((1, 2, 4096, 128), 0),  # too few programs
        ((1, 24, 32768, 128), 0),  # one head exceeds the memory limit
        ((1, 24, 4096, 64), 0),
    ],
)
def test_stored_plan_fills_the_gpu_within_its_memory_limit(shape, expected):
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    assert tiling.count_stored_heads(Problem(*[Dual(x, x)] * 3, None, False, 1.0)) == expected


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="counts in Triton's interpreter")
@pytest.mark.parametrize("width", [40, 72])
def test_pair_and_backward_waste_few_flops(width):
    assert 1 <= compute_flop_ratio(width) <= 1.7


def check_beside_stock(name, case):
    with path(name) as device:
        data = case.draw(device)
        actual = derivatives(ours, case, data)
    peer = derivatives(stock, case, data)
    for key, exact in derivatives(oracle, case, data, torch.float64).items():
        assert relative_error(actual[key], exact) <= 2 * relative_error(peer[key], exact) < 1, key


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("logits", "tangents"), [(1, "qkv"), (30, "qkv"), (30, "")])
def test_half_precision_error_is_at_most_twice_math_attentions(name, dtype, logits, tangents):
    width = 256 if name == "wide" else 64
    case = Case(heads=1, queries=128, keys=128, width=width, logits=logits, tangents=tangents, dtype=dtype)
    check_beside_stock(name, case)


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize(
    "sizes",
    [
        {"logits": 50, "tangent_size": 1000, "value_size": 1e-2, "cotangent_size": 1e-2},  # Ṗ over 65,504
        {"logits": 1e-4, "value_size": 1000, "cotangent_size": 1000},  # dS over 65,504
        {"cotangent_size": 1e-3, "value_size": 1e-2, "logits": 4},  # dS subnormal
    ],
)
def test_float16_range(name, sizes):
    check_beside_stock(name, Case(heads=1, queries=64, keys=96, dtype=torch.float16, **sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(
    ("width", "keys"), [(32, 1000), (40, 77), (64, 4096), (72, 256), (128, 1024), (160, 256), (512, 256)]
)
def test_full_sizes_on_the_device(dtype, width, keys):
    check("flash", Case(batch=2, queries=1000, keys=keys, width=width, dtype=dtype))


@pytest.mark.gpu
def test_more_heads_than_a_grid_axis_holds():
    check("flash", Case(batch=300, heads=300, queries=3, keys=5, dtype=torch.float16))


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    case = Case(batch=3, heads=1, queries=8, keys=8, dtype=torch.float16)
    with path("flash") as device:
        (q, k, v), tangents, *rest = data = case.draw(device)
        memory = torch.empty(2**31 + 128, dtype=case.dtype, device=device)
        spread = memory.as_strided(k.shape, (2**30, 128, 16, 1)).copy_(k)
        actual = derivatives(ours, case, ([q, spread, v], tangents, *rest))
        assert relative_error(actual.values(), derivatives(ours, case, data).values()) == 0
