import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, note, settings
from hypothesis import strategies as st

from isofast.ops import group_norm_silu
from isofast.ops._group_norm import GroupNorm, GroupNormKernels, group_norm
from isofast.ops._rule import Dual, stack
from tests.rules import DTYPES, channels_last_randn, check_rule, threads
from tests.support import TOLERANCE, backend, relative_error

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*encountered in:RuntimeWarning"
)  # masked, in the interpreter
both_backends = pytest.mark.parametrize("name", ["cpp", "triton"])

LAYOUTS = {
    "channels last": lambda x: x,
    "contiguous": lambda x: x.contiguous(),
    "channel slice": lambda x: torch.cat([x, x], 1)[:, 1 : 1 + x.shape[1]],
    "batch inside": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}


def check(inputs, tangents, groups, silu=True):
    def op(x, weight, bias, offset):
        y = group_norm(x, groups, weight, bias, 1e-5, silu=silu, offset=offset, stacked=True)
        assert y.primal.dtype == x.primal.dtype
        assert y.primal.grad_fn.name() == "_ForwardBackward", "the definition ran"
        return y

    check_rule(op, GroupNorm(groups, 1e-5, silu).definition, inputs, tangents)


def everything(shape, device, dtype=torch.float32):
    """x, a shared weight, and a bias and an offset for each sample."""
    operands = [torch.randn(size, device=device) for size in (shape[1], shape[:2], shape[:2])]
    return [channels_last_randn(shape, dtype, device), *operands]


@st.composite
def cases(draw, most_groups):
    groups, members = draw(st.integers(1, most_groups)), draw(st.sampled_from([1, 3, 4, 7, 10, 16]))
    image = draw(st.sampled_from([(5, 3), (8, 8), (37,), (2, 3, 4)] + [(), (1, 1)] * (members > 4)))
    batch, channels, dtype = draw(st.integers(1, 3)), groups * members, draw(DTYPES)
    layout = draw(st.sampled_from(list(LAYOUTS)))
    sizes = draw(st.tuples(*[st.sampled_from([(channels,), (batch, channels), (1, channels), None])] * 3))
    operand_dtype = draw(st.sampled_from([torch.float32, dtype, torch.float64]))
    present = [0, *(i + 1 for i, size in enumerate(sizes) if size)]
    moving = draw(st.sets(st.sampled_from(present), min_size=1))
    if members == 1 and 3 in moving:  # this offset is normalised away, and alone would leave only rounding
        moving = moving | {0}

    def tensors(device, wanted):
        x = LAYOUTS[layout](channels_last_randn((batch, channels, *image), dtype, device))
        operands = [
            size and torch.randn(*size, 2, dtype=operand_dtype, device=device)[..., 0] for size in sizes
        ]
        return [t if i in wanted else None for i, t in enumerate([x, *operands])]

    silu = draw(st.booleans())
    note(
        f"{batch=} {groups=} {members=} {image=} {dtype} {layout} {sizes=} {operand_dtype} {moving=} {silu=}"
    )
    return lambda device: (tensors(device, present), tensors(device, moving), groups, silu)


@pytest.mark.slow
@settings(max_examples=150)
@given(case=cases(most_groups=33))
def test_cpp_matches_definition(case):
    with backend("cpp") as device:
        check(*case(device))


@pytest.mark.slow
@settings(max_examples=8)
@given(case=cases(most_groups=5))
def test_triton_matches_definition(case):
    with backend("triton") as device:
        check(*case(device))


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 224, 16, 16), 32),
        ((1, 320, 9, 7), 32),
        ((2, 1280, 4, 4), 32),
        ((1, 2560, 3, 3), 32),
        ((2, 3, 90, 91), 1),
    ],
)
def test_cpp_at_real_widths(shape, groups):
    with threads(2):
        check(everything(shape, "cpu"), everything(shape, "cpu"), groups)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "groups", "dtype", "launches"),
    [
        ((1, 224, 2, 3), 32, torch.bfloat16, 1),  # slabs of 56 channels
        ((2, 80, 2, 2), 20, torch.float32, 1),  # a short last slab
        ((2, 3, 67, 67), 3, torch.float16, 3),  # several chunks
        ((1, 264, 2, 2), 1, torch.float32, 3),  # a group that spans slabs
    ],
)
def test_triton_tilings(shape, groups, dtype, launches):
    from isofast.ops._group_norm.launch import Config, _plan

    assert len(_plan(Config(), shape[0], shape[2] * shape[3], shape[1], groups, True)) == launches
    with backend("triton") as device:
        check(everything(shape, device, dtype), everything(shape, device, dtype), groups)


def test_triton_adds_more_chunks_than_one_tile_holds():
    from isofast.ops._group_norm.launch import Config, _plan

    sizes = _plan(Config(), 1, 131, 260, 1, False)[1][2]
    assert sizes["splits"] > sizes["BLOCK_S"]
    with backend("triton") as device:
        x = channels_last_randn((1, 260, 131), device=device) + torch.arange(131, device=device)
        assert relative_error(group_norm_silu(x, 1), group_norm_silu(x.double(), 1)) < TOLERANCE[x.dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(128, 128, 16, 16), (1, 128, 250, 256), (2, 672, 32, 32), (2, 2560, 8, 8)])
def test_real_sizes_on_the_device(shape, dtype):
    check(everything(shape, "cuda", dtype), everything(shape, "cuda", dtype), 32)


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB")
    x = channels_last_randn((1, 128, 256, 256), torch.bfloat16, "cuda")
    y = group_norm_silu(x.expand(257, -1, -1, -1).contiguous(memory_format=torch.channels_last), 32)
    assert relative_error(y[-1], group_norm_silu(x.double(), 32)) < TOLERANCE[x.dtype]


@pytest.mark.slow
@both_backends
@pytest.mark.parametrize("outlier", [None, 0.0], ids=["plain", "first pixel far off"])
def test_large_mean(name, outlier):
    shape = (1, 8, 46, 46)
    with backend(name) as device:
        inputs = everything(shape, device)
        inputs[0] += 1e4
        if outlier is not None:
            inputs[0][..., 0, 0] = outlier
        check(inputs, everything(shape, device), groups=2)


@both_backends
def test_extreme_values(name):
    with backend(name) as device:
        x = channels_last_randn((3, 4, 5, 5), device=device)
        x[1], x[2, 0, 0, 0] = 7, torch.nan
        bias = torch.tensor([-1e4, -20, 20, 1e4], device=device)
        y = group_norm_silu(x, 2, None, bias)
    expected = F.silu(F.group_norm(x.double(), 2, torch.ones_like(bias).double(), bias.double()))
    torch.testing.assert_close(y, expected.float(), equal_nan=True, atol=1e-15, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpp_bits_depend_on_neither_threads_nor_batch(dtype):
    shape = (3, 24, 50, 47)
    tensors = [*everything(shape, "cpu", dtype), *everything(shape, "cpu", dtype)]
    tensors = [t.expand(shape[:2]) if t.ndim == 1 else t for t in tensors]
    rule = GroupNormKernels(4, 1e-5, silu=True)

    def results(count, samples):
        inputs, tangents = [t[samples] for t in tensors[:4]], [t[samples] for t in tensors[4:]]
        with threads(count):
            y, y_dot, saved = rule.forward(inputs, tangents, primal=True)
            return [t[-1] for t in (y, y_dot, *rule.backward(inputs, tangents, saved, y_dot, y, [True] * 8))]

    expected = results(1, slice(None))
    for count, samples in [(2, slice(None)), (3, slice(None)), (3, slice(2, 3))]:
        assert all(map(torch.equal, results(count, samples), expected))


@both_backends
def test_any_one_gradient_can_be_asked_for_alone(name):
    rule = GroupNormKernels(2, 1e-5, silu=True)
    with backend(name) as device:
        inputs, tangents = (everything((2, 4, 3, 3), device) for _ in range(2))
        y, y_dot, saved = rule.forward(inputs, tangents, primal=True)
        assert rule.forward(inputs, tangents, primal=False)[0] is None
        expected = rule.backward(inputs, tangents, saved, y, y_dot, [True] * 8)
        assert stack(expected[0], expected[4]) is not None
        for i in (0, 3, 4, 5):
            grads = rule.backward(inputs, tangents, saved, y, y_dot, [j == i for j in range(8)])
            assert [j for j, grad in enumerate(grads) if grad is not None] == [i]
            torch.testing.assert_close(grads[i], expected[i])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_result_has_the_layout_and_dtype_of_x(layout, dtype):
    x = torch.randn(2, 8, 3, 5, dtype=dtype).contiguous(memory_format=layout)
    with torch.autocast("cpu"), torch.autograd.forward_ad.dual_level():
        y = group_norm(
            Dual(x, x.clone()), 2, torch.ones(8), None, 1e-5, offset=torch.ones(2, 8), stacked=True
        )
    assert all((t.dtype, t.stride()) == (dtype, x.stride()) for t in y)
    assert dtype == torch.float64 or stack(*y) is not None


def test_definition():
    inputs = [t.double().requires_grad_() for t in everything((2, 4, 3), "cpu")]
    x, weight, bias, offset = inputs
    definition = GroupNorm(2, 1e-5, silu=True).definition
    expected = F.silu(F.group_norm(x + offset[..., None], 2, weight) + bias[..., None])
    assert relative_error(definition(*inputs), expected) < TOLERANCE[torch.float64]
    assert torch.autograd.gradcheck(definition, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(definition, inputs)


def test_empty_batch():
    assert group_norm_silu(torch.randn(0, 4, 3, 3), 2).shape == (0, 4, 3, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(4), 2), r"shape \(N, C, ...\)"),
        ((torch.zeros(2, 4, dtype=torch.int64), 2), "int64"),
        ((torch.zeros(2, 4, 3), 3), "4 channels cannot be split into 3"),
        ((torch.zeros(2, 4, 3), 0), "into 0"),
        ((torch.zeros(2, 4, 3), 2, torch.zeros(3)), r"weight must be \(4,\)"),
        ((torch.zeros(2, 4, 3), 2, None, torch.zeros(3, 4)), r"bias must be .* not \(3, 4\)"),
        ((torch.zeros(2, 4, 3), 2, torch.zeros(4, device="meta")), "weight is on meta"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        group_norm_silu(*arguments)


def test_a_short_tangent_never_reaches_a_kernel():
    with pytest.raises(ValueError, match=r"must be \(2, 4, 3\)"):
        group_norm(Dual(torch.zeros(2, 4, 3), torch.zeros(1, 4, 3)), 2, None, None, 1e-5)
