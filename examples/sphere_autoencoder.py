"""The paper's toy: flatten the sphere S² with an autoencoder, under three losses.

    python examples/sphere_autoencoder.py --output sphere_autoencoder.png

Each run starts from the same weights and sees the same points. The script prints how far each encoder is from
a scaled isometry of the sphere, and draws what it does to a grid and to circles of one size.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import isofast

LOSSES = {"reconstruction alone": None, "with G = I": "chart", "with the sphere's metric": "sphere"}

# No continuous map flattens a whole sphere, so the data stop at this angle from the south pole.
REACH = math.radians(120)


def on_sphere(angle, longitude):
    angle, longitude = torch.broadcast_tensors(angle, longitude)
    return torch.stack([angle.sin() * longitude.cos(), angle.sin() * longitude.sin(), -angle.cos()], -1)


def from_square(height, turn):
    """Maps the unit square onto the data's part of the sphere, with equal areas."""
    return on_sphere(torch.acos(1 - height * (1 - math.cos(REACH))), 2 * math.pi * turn)


def mlp(inputs, outputs, width=64):
    hidden = [nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def train(name, args):
    torch.manual_seed(args.seed)
    data = torch.Generator().manual_seed(args.seed)
    encoder, decoder = mlp(3, 2), mlp(2, 3)
    iso = isofast.IsometryLoss(encoder, features=None, metric=LOSSES[name]) if LOSSES[name] else None
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    for _ in trange(args.steps, desc=name, leave=False, disable=None):
        x = from_square(*torch.rand(2, 256, generator=data))
        z, penalty = (encoder(x), 0) if iso is None else iso.with_output(x)
        loss = F.mse_loss(decoder(z), x) + args.lambda_iso * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return encoder, decoder


def distortion(encoder, x):
    """2·E[Tr R²] / E[Tr R]² − 1 under the sphere's metric, which is 0 for a scaled isometry."""
    basis = math.sqrt(2) * torch.eye(2)[:, None].expand(2, len(x), 2)  # as probes, these give exact traces
    return 2 * isofast.IsometryLoss(encoder, features=None, num_probes=2)(x, probes=basis).item() - 1


def guides():
    """Parallels, meridians and circles of one size, each as (curves, points, 3)."""
    turn, radius = torch.linspace(0, 2 * math.pi, 97), 0.13
    parallels = on_sphere(torch.linspace(0, REACH, 9)[1:, None], turn)
    meridians = on_sphere(torch.linspace(0, REACH, 97), turn[:-1:8, None])
    angle, longitude = torch.cartesian_prod(torch.linspace(0, REACH, 9)[1::2], turn[:-1:16]).T[..., None]
    centre, north = on_sphere(angle, longitude), on_sphere(angle + math.pi / 2, longitude)
    rim = turn.cos()[:, None] * north + turn.sin()[:, None] * torch.linalg.cross(centre, north)
    return torch.cat([parallels, meridians]), math.cos(radius) * centre + math.sin(radius) * rim


def globe(x):
    """A view from outside, with the far side left out."""
    eye, up = on_sphere(torch.tensor([1.0, 1.0 + math.pi / 2]), torch.tensor(0.3))
    view = x @ torch.stack([torch.linalg.cross(up, eye), up], 1)
    return view.masked_fill((x @ eye < 0)[..., None], math.nan)


def plot(maps, x, path):
    figure = Figure(figsize=(3 * len(maps), 3.5), layout="constrained")
    grid, circles = guides()
    for axes, (title, flatten) in zip(figure.subplots(1, len(maps)), maps.items(), strict=True):
        axes.scatter(*flatten(x).T, c=(0.62 + 0.38 * x).numpy(), s=14, linewidths=0)
        axes.plot(*flatten(grid).permute(2, 1, 0), color="white", linewidth=0.6)
        axes.plot(*flatten(circles).permute(2, 1, 0), color="black", linewidth=0.9)
        axes.set_title(title, fontsize=11)
        axes.set_aspect("equal", adjustable="datalim")
        axes.set_axis_off()
    figure.savefig(path, dpi=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000, help="for each loss (default: %(default)s)")
    parser.add_argument("--lambda-iso", type=float, default=0.1, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default="sphere_autoencoder.png", help="the figure")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    args.output.parent.mkdir(parents=True, exist_ok=True)

    index = torch.arange(20_000) + 0.5
    held_out = from_square(index / len(index), index * (math.sqrt(5) - 1) / 2 % 1)  # an even spiral
    maps = {"the data, on S²\n": globe}
    print(f"{'loss':<26}{'distortion':>10}{'reconstruction MSE':>20}")
    for name in LOSSES:
        encoder, decoder = train(name, args)
        with torch.no_grad():
            score, error = distortion(encoder, held_out), F.mse_loss(decoder(encoder(held_out)), held_out)
        print(f"{name:<26}{score:>10.3f}{error:>20.1e}")
        maps[f"{name}\ndistortion {score:.2f}"] = encoder
    with torch.no_grad():
        plot(maps, held_out, args.output)
    print(f"Figure: {args.output}")


if __name__ == "__main__":
    main()
