"""Which samples a call measures: the gate, `max_samples`, `every`, and the arguments that go with them."""

import dataclasses
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from diffusers import UNet3DConditionModel
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from isofast import IsometryLoss, PathLengthLoss
from isofast.regularizer._samples import is_call_measured
from tests.oracle import gradients, ratio, slope
from tests.support import DEVICE, relative_error, small_unet


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.mid_block = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double()
        self.inputs = []

    def forward(self, x, *args, **kwargs):
        self.inputs.append(x.detach())
        return self.mid_block(x)


def measured(model, x):
    return [i for i, row in enumerate(x) if any(torch.equal(row, seen) for seen in model.inputs[-1])]


@given(
    st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 8), st.integers(1, 2), st.integers(0, 99)
)
def test_max_samples_is_the_ratio_of_those_drawn_times_the_active_share(active, most, num_probes, seed):
    torch.manual_seed(seed)
    model, active = Timed(), torch.tensor(active)
    x, v = torch.randn(len(active), 5).double(), torch.randn(num_probes, len(active), 4).double()
    iso = IsometryLoss(model, max_samples=most, num_probes=num_probes)
    loss = iso(x, active=active, probes=v)
    if not active.any():
        assert loss == 0
        return
    drawn = measured(model, x)
    assert len(drawn) == min(most, active.sum()) and active[drawn].all()
    expected = (
        IsometryLoss(model, num_probes=num_probes)(x[drawn], probes=v[:, drawn]) * active.double().mean()
    )
    assert relative_error([loss, *gradients(loss, model)], [expected, *gradients(expected, model)]) < 1e-6


def test_the_draw_is_uniform_over_the_active_samples():
    model, x, counts = Timed(), torch.randn(6, 5).double(), Counter()
    iso, t = IsometryLoss(model, max_samples=2), torch.tensor([900, 1, 800, 700, 2, 600])
    with torch.no_grad():
        for _ in range(300):
            iso(x, t)
            counts[tuple(measured(model, x))] += 1
    assert len(counts) == 6 and 30 < min(counts.values()) <= max(counts.values()) < 70


@pytest.mark.parametrize("t", [[900, 1, 2, 600], [1, 2, 700, 3], [1, 2, 3, 4]])
@pytest.mark.parametrize("options", [{}, {"cuda_graph": True}])
def test_with_few_active_samples_max_samples_changes_nothing(t, options):
    unet, t = small_unet().to(DEVICE), torch.tensor(t, device=DEVICE)
    x = torch.randn(4, 3, 4, 4, device=DEVICE) * (t >= 500).view(-1, 1, 1, 1)  # the others lie on no sphere
    results = []
    for iso in IsometryLoss(unet), IsometryLoss(unet, max_samples=2, **options):
        loss = iso(x, t, generator=torch.Generator(DEVICE).manual_seed(1))
        results.append([loss, *gradients(loss, unet), iso.last_traces.nan_to_num(-1)])
    assert relative_error(*results) < 1e-3


@pytest.mark.parametrize("loss", [IsometryLoss, PathLengthLoss])
def test_every_nth_training_call_counts_n_times(loss):
    model, x = Timed(), torch.randn(3, 5).double()
    thinned, plain = loss(model, every=3), loss(model)

    def value(regularizer):
        model.inputs.clear()
        return regularizer(x, generator=torch.Generator().manual_seed(0))

    for call in range(7):
        with torch.no_grad():
            assert value(thinned) == value(plain)  # which is no training call
        if call == 4:
            state, thinned = thinned.state_dict(), loss(model, every=3)
            thinned.load_state_dict(state)
        actual = value(thinned)
        actual.backward()
        assert (not model.inputs and actual == 0) if call % 3 else actual == 3 * value(plain) != 0
    assert value(thinned.eval()) == value(plain.eval())


def test_with_output_gives_the_output_on_a_skipped_call():
    model, x = Timed(), torch.randn(3, 5).double()
    iso = IsometryLoss(model, every=2, max_samples=1)
    pairs = [iso.with_output(x) for _ in range(2)]
    assert all(torch.equal(output, model(x)) for output, _ in pairs) and pairs[0][1] > 0 == pairs[1][1]


@pytest.mark.parametrize("name", ["max_samples", "every", "num_train_timesteps"])
@pytest.mark.parametrize("value", [0, 1.5, "all", True, float("inf")])
def test_bad_counts_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        IsometryLoss(Timed(), **{name: value})


class Labelled(Timed):
    def forward(self, x, labels=None, timesteps=None):
        return super().forward(x)


T = torch.tensor([900, 1, 600])


@pytest.mark.parametrize(
    "kind, args, kwargs",
    [
        (Timed, (), {"time": T}),
        (Timed, (), {"sigma": T, "mask": torch.ones(3, 2)}),
        (Timed, (T[:, None],), {}),
        (Labelled, (torch.tensor([0, 999, 0]), T), {}),
        (Labelled, (torch.tensor([0, 999, 0]),), {"timesteps": T}),
    ],
)
def test_the_gate_finds_the_timestep(kind, args, kwargs):
    model, x = kind(), torch.randn(3, 5).double()
    IsometryLoss(model)(x, *args, **kwargs)
    assert measured(model, x) == [0, 2]


@pytest.mark.parametrize(
    "kwargs",
    [{"level": T}, {"time": T, "sigma": T}, {"noise": torch.tensor(0.5)}, {"step": 10}, {"step": [1, 2, 3]}],
)
def test_an_argument_that_may_be_the_timestep_is_not_ignored(kwargs):
    model, x = Timed(), torch.randn(3, 5).double()
    with pytest.raises(ValueError, match=f"{next(iter(kwargs))}=.*active="):
        IsometryLoss(model)(x, **kwargs)
    assert (
        IsometryLoss(model, gamma=0)(x, **kwargs) > 0 and IsometryLoss(model)(x, active=T > 0, **kwargs) > 0
    )


def test_nor_is_one_in_a_dict_or_after_the_labels():
    class Late(Timed):
        def forward(self, x, labels, step):
            return super().forward(x)

    x = torch.randn(3, 5).double()
    with pytest.raises(ValueError, match="whether t= is"):
        IsometryLoss(Timed())(x, condition={"t": T})
    with pytest.raises(ValueError, match="whether step= is"):
        IsometryLoss(Late())(x, T % 7, step=T)


@pytest.mark.parametrize("steps", [10, 500, 700])
def test_a_shorter_schedule_must_be_named(steps):
    def train(iso):
        with torch.no_grad():
            for _ in range(20):
                iso(torch.randn(128, 5).double(), torch.randint(steps, (128,)))

    with pytest.raises(ValueError, match="num_train_timesteps"):
        train(IsometryLoss(Timed(), max_samples=1))
    train(IsometryLoss(Timed(), num_train_timesteps=steps, max_samples=1))
    train(IsometryLoss(Timed(), num_train_timesteps=1000, max_samples=1))


@dataclasses.dataclass
class Condition:
    gains: list


def by_row(h, gains):
    return torch.stack([row * gain for row, gain in zip(h, gains, strict=False)])


def attend(h, mask):
    return F.scaled_dot_product_attention(h, h, h, attn_mask=mask)


# With a batch of 4, and h of shape (batch, 4, 4): the model's use of its argument, and that argument.
ARGUMENTS = {
    "a shared float mask": (attend, lambda: torch.randn(4, 4).double()),
    "a shared causal mask": (attend, lambda: torch.ones(4, 4).tril().bool()),
    "a mask for each sample": (attend, lambda: (torch.rand(4, 4, 4) < 0.5) | torch.eye(4).bool()),
    "shared positions": (torch.add, lambda: torch.randn(4, 4).double()),
    "a shift for each sample": (torch.add, lambda: torch.randn(4, 1, 4).double()),
    "shared indices": (lambda h, order: h[:, order].cumsum(1), lambda: torch.tensor([2, 0, 3, 1])),
    "labels": (lambda h, labels: h * (1 + labels[:, None, None]), lambda: torch.tensor([0, 2, 0, 1])),
    "a number for each sample": (by_row, lambda: [1.0, 2.0, 3.0, 4.0]),
    "a caption for each sample": (
        lambda h, text: by_row(h, map(len, text)),
        lambda: ["a", "bb", "ccc", "dddd"],
    ),
    "a tensor for each sample": (by_row, lambda: list(torch.randn(4, 4).double())),
    "a tensor for each layer": (
        lambda h, terms: h + sum(terms),
        lambda: list(torch.randn(4, 4, 1, 4).double()),
    ),
    "a size": (lambda h, pads: F.pad(h, pads), lambda: (1, 0, 0, 1)),
    "the batch on a later axis": (lambda h, c: h + c.permute(1, 0, 2), lambda: torch.randn(1, 4, 4).double()),
    "the last of the layers' states": (lambda h, states: h * states[-1], lambda: torch.randn(4, 4).double()),
    "an array": (lambda h, c: h * torch.as_tensor(c)[:, None], lambda: torch.randn(4, 4).double().numpy()),
    "an object": (lambda h, c: by_row(h, c.gains), lambda: Condition([1.0, 2.0, 3.0, 4.0])),
}


class Conditioned(nn.Module):
    def __init__(self, use, dropout=0.0):
        super().__init__()
        self.use, self.first, self.drop = use, nn.Linear(4, 4).double(), nn.Dropout(dropout)

    def forward(self, x, t, extra):
        return self.drop(self.use(self.first(x), extra).tanh())


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("t, options", [([1, 2, 900, 3], {}), ([900, 1, 800, 700], {"num_probes": 2})])
def test_arguments_as_long_as_the_batch(name, t, options):
    model, extra, t = Conditioned(ARGUMENTS[name][0]), ARGUMENTS[name][1](), torch.tensor(t)
    x, probes = torch.randn(4, 4, 4).double(), torch.randn(options.get("num_probes", 1), 4, 16).double()

    def whole_batch(v):
        b = torch.autograd.functional.jvp(lambda x: model(x, t, extra), x, v.view_as(x), create_graph=True)[1]
        c = torch.autograd.functional.vjp(lambda x: model(x, t, extra), x, b, create_graph=True)[1]
        return torch.stack([b.flatten(1).square().sum(1), c.flatten(1).square().sum(1)])

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = ratio(torch.stack([whole_batch(v) for v in probes]).mean(0), t >= 500)
    loss = IsometryLoss(model, metric="ambient", features=None, **options)(x, t, extra, probes=probes)
    assert relative_error([loss, *gradients(loss, model)], [expected, *gradients(expected, model)]) < 1e-6


def test_indices_behind_a_gate_of_zero_are_not_guessed_at():
    model = Conditioned(lambda h, ids: h + model.gate * ids[:, None])
    model.gate, x, v = nn.Parameter(torch.zeros(())), torch.randn(4, 4, 4).double(), torch.randn(1, 4, 15)
    iso, ids, t = IsometryLoss(model, features=None), torch.arange(4), torch.tensor([900, 1, 2, 3])
    for _ in range(4):
        actual = iso(x, t, ids, probes=v)
        expected = iso(x[:1], t[:1], ids, probes=v[:, :1]) / 4
        assert relative_error(gradients(actual, model), gradients(expected, model)) < 1e-6
        model.gate.data += 0.1


def test_timesteps_in_an_array_are_cut_too():
    class Stepped(Conditioned):
        def forward(self, x, t):
            return super().forward(x, t, torch.as_tensor(t)[:, None] / 500)

    iso, t = IsometryLoss(Stepped(torch.mul), features=None), torch.tensor([900, 1, 2, 3])
    x, v = torch.randn(4, 4).double(), torch.randn(1, 4, 3)
    assert iso(x, t.numpy(), probes=v) == iso(x, t, probes=v)


def test_rows_that_the_model_holds_are_not_taken_for_frames():
    def loss():
        return IsometryLoss(model, features=None)

    model = Conditioned(lambda h, _: h * model.rows)
    x, t, v = torch.randn(4, 4).double(), torch.tensor([900, 1, 2, 3]), torch.randn(1, 4, 3)
    model.rows, early = torch.randn(1, 4), loss()
    expected = early(x, t, None, probes=v)
    model.rows = torch.cat([model.rows, torch.randn(3, 4)])
    assert relative_error(loss()(x, t, None, probes=v), expected) < 1e-10
    with pytest.raises(ValueError, match="pass that as an argument"):
        early(x, t, None)


def test_a_shared_argument_is_found_behind_dropout_and_a_weight_of_zero():
    gain, rows = torch.zeros(()), []
    model = Conditioned(
        lambda h, positions: rows.append((len(h), len(positions))) or h + gain * positions, 0.5
    )
    IsometryLoss(model, features=None)(
        torch.randn(4, 4, 4).double(), torch.tensor([1, 900, 2, 3]), torch.ones(4, 4)
    )
    assert rows[-1] == (1, 4)


class TwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.GRU(5, 3, batch_first=True).double()

    def forward(self, x):
        return {"last": self.block(x)[1][0], "all": self.block(x)[0]}


def test_features_choose_among_outputs():
    model, x, v = TwoStreams(), torch.randn(2, 4, 5).double(), torch.randn(1, 2, 19)
    for features in "block", None:
        with pytest.raises(ValueError, match=r"ambiguous.*\(2, 4, 3\)"):
            IsometryLoss(model, features=features)(x)
    choices = ("block", 0), (None, "all"), ("block", lambda output: output[0]), lambda m, x: m.block(x)[0]
    values = [IsometryLoss(model, features=features).with_output(x, probes=v) for features in choices]
    assert all(
        reg == values[0][1] and torch.allclose(output["all"], model(x)["all"]) for output, reg in values
    )
    assert IsometryLoss(model, features=(None, "last"))(x, probes=v) != values[0][1]
    with pytest.raises(ValueError, match="no output 2"):
        IsometryLoss(model, features=("block", 2))(x)


def test_frames_may_be_folded_into_the_batch():
    model = UNet3DConditionModel(
        block_out_channels=(32,),
        layers_per_block=1,
        down_block_types=("DownBlock3D",),
        up_block_types=("UpBlock3D",),
        cross_attention_dim=6,
        attention_head_dim=8,
    )
    model = model.double().eval()
    x, text, v = torch.randn(2, 4, 3, 2, 2).double(), torch.randn(2, 2, 6).double(), torch.randn(1, 2, 47)
    iso = IsometryLoss(model)
    together = torch.stack(iso.traces(x, 700, text, probes=v))
    assert (
        relative_error(together[:, 1:], torch.stack(iso.traces(x[1:], 700, text[1:], probes=v[:, 1:]))) < 1e-8
    )
    exact, numerical = slope(lambda: iso(x, 700, text, probes=v), model, 1e-7)
    assert exact == pytest.approx(numerical, rel=1e-4)


@pytest.mark.parametrize("mix", [lambda h: h.transpose(0, 1), lambda h: h - h.mean(0)])
def test_features_that_mix_the_samples_are_refused(mix):
    model = Conditioned(lambda h, _: mix(h))
    with pytest.raises(ValueError, match="depend on the other samples"):
        IsometryLoss(model, features=None)(torch.randn(2, 4, 4).double(), 700, None)


@pytest.mark.parametrize("every", [2, 4, 5])
@pytest.mark.parametrize("calls_per_step", [1, 2, 4, 5, 16, 64])
def test_every_measures_each_call_of_a_step_equally_often(every, calls_per_step):
    is_measured = torch.tensor([is_call_measured(i, every) for i in range(1000 * every * calls_per_step)])
    assert is_measured.view(-1, every).sum(1).eq(1).all()
    assert (every * is_measured.view(-1, calls_per_step).double().mean(0) - 1).abs().max() < 0.1
