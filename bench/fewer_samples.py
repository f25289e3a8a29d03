"""How much of the regulariser's effect is left with fewer samples, or on fewer steps.

    python -m bench.fewer_samples --folder /usr/share/datasets/fashion-mnist

It takes the options of `bench.paper_comparison`, and likewise continues a run that was stopped.
"""

import sys
from pathlib import Path

import torch
from torch.utils.data import Subset

import isofast
from bench import paper_comparison as paper
from isofast import metrics
from isofast.data import open_dataset
from isofast.diffusion import noise
from isofast.metrics import Noise

DEFAULTS = "--output runs/fewer --size 24 --widths 32 64 128 --pretrain-steps 500 --pretrain-lr 1e-3"
DEFAULTS += " --steps 200 --lambdas 0.01 --ratio-samples 128 --mcn-samples 12 --denoising-samples 1000"
SEEDS = 1, 2
ARMS = {
    "none": {"regularizer": "none"},
    "all": {"max_samples": "all", "every": 1},
    "4": {"max_samples": 4, "every": 1},
    "2": {"max_samples": 2, "every": 1},
    "8, every 4th step": {"max_samples": 8, "every": 4},
    "4, every 4th step": {"max_samples": 4, "every": 4},
    "2, every 4th step": {"max_samples": 2, "every": 4},
}


def ratio(model, images, probes=4):
    """E[Tr R²] / E[Tr R]² on noised held-out images, at timesteps spread over the active half."""
    total = len(model.scheduler.alphas_cumprod)
    t = torch.linspace(total // 2, total - 1, len(images)).long().to(model.device)
    clean = torch.stack([image[0] if isinstance(image, tuple) else image for image in images]).to(
        model.device
    )
    x = model.scheduler.add_noise(clean, noise(model, len(images), seed=2), t)
    iso, generator = (
        isofast.IsometryLoss(model.unet.eval(), num_probes=probes),
        torch.Generator().manual_seed(0),
    )
    parts = [
        torch.stack(iso.traces(*rows, generator=generator))
        for rows in zip(x.split(8), t.split(8), strict=True)
    ]
    trace, trace_squared = torch.cat(parts, 1).double().mean(1)
    return float(trace_squared / trace**2)


def scores(args, model):
    held_out = open_dataset(args.held_out, model.image_shape[1:], model.image_shape[0])
    first = lambda count: Subset(held_out, range(count))  # noqa: E731
    options = {"batch_size": args.eval_batch_size, "progress": False}
    return (
        ratio(model, first(args.ratio_samples)),
        metrics.vor(model, Noise(model, args.mcn_samples), batch_size=16).value,
        paper.denoising_loss(model, first(args.denoising_samples), options).value,
    )


def main(argv):
    args = paper.parse([*DEFAULTS.split(), *argv])
    paper.claim(args)
    root, base = Path(args.output), isofast.load(args.model) if args.model else paper.new_model(args)
    if not args.model:
        base = paper.train(
            args, root / "base", base, args.pretrain_steps, args.pretrain_lr, regularizer="none"
        )
    print("| samples | λ | seed | held-out ratio | VoR | denoising loss |\n" + "|---" * 6 + "|")
    for weight in args.lambdas:
        for seed in SEEDS:
            for label, options in ARMS.items():
                options = options | {"lambda_iso": 0.0 if label == "none" else weight, "seed": seed}
                folder = root / "_".join(f"{key}={value}" for key, value in options.items())
                model = paper.train(
                    args, folder / "model", base, args.steps, args.lr, progress=False, **options
                )
                counts = [args.ratio_samples, args.mcn_samples, args.denoising_samples]
                found = paper.cached(folder, "scores", counts, lambda: scores(args, model))  # noqa: B023
                print(
                    f"| {label} | {weight:g} | {seed} | {found[0]:.4f} | {found[1]:.3f} | {found[2]:.5f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main(sys.argv[1:])
