"""What TF32 convolutions, torch's default on a GPU, do to results on the CIFAR-10 DDPM. Without a GPU:

python -m tests.rehearsal bench.tf32
"""

import torch

import isofast
from bench.harness import pretrained
from isofast import metrics
from isofast.diffusion import noise


def gradient(model):
    x, t = noise(model, 2), torch.tensor([950, 600])
    loss = isofast.IsometryLoss(model.unet)(x, t.to(x.device), generator=torch.Generator().manual_seed(0))
    parts = torch.autograd.grad(loss, list(model.unet.parameters()), allow_unused=True)
    return torch.cat([part.flatten() for part in parts if part is not None])


RESULTS = {
    "isometry ratio, 4 latents, 10 steps": lambda m: metrics.isometry_ratio(m, noise(m, 4), 10),
    "mRTL, 2 paths of 5 points, 10 steps": lambda m: metrics.mrtl(m, *noise(m, 4).chunk(2), 10, 5),
    "images, 4 latents, 20 steps": lambda m: isofast.sample(m, noise(m, 4), 20),
    "the loss's gradient, 2 samples": gradient,
}


def main():
    if not torch.cuda.is_available():
        raise SystemExit(__doc__)
    model = pretrained()
    print("| result | in float32 | relative change with TF32 |\n|---|---|---|")
    for name, compute in RESULTS.items():
        results = []
        for tf32 in (False, True):
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
                results.append(compute(model))
        scored = isinstance(results[0], metrics.Score)
        exact, rounded = (
            torch.tensor(r.value, dtype=torch.float64) if scored else r.double() for r in results
        )
        shown = f"{results[0].value:.4g} ± {results[0].error:.2g}" if scored else ""
        print(f"| {name} | {shown} | {float((rounded - exact).norm() / exact.norm()):.1e} |", flush=True)


if __name__ == "__main__":
    main()
