"""The isometry loss in a plain training loop: python examples/plain_loop.py [STEPS]"""

import sys

import torch
import torch.nn.functional as F
from toy_problem import make_batches, make_unet

import isofast


def main(steps: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    unet = make_unet().to(device)
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
    iso = isofast.IsometryLoss(unet, max_samples=8, every=4)

    for step, batch in enumerate(make_batches(steps)):
        x_t, t, noise = (tensor.to(device) for tensor in batch)
        denoising = F.mse_loss(unet(x_t, t).sample, noise)
        reg = iso(x_t, t)
        (denoising + 0.01 * reg).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % iso.every == 0:  # on the other steps the regulariser is zero
            print(f"step {step}: denoising {denoising.item():.4f}, isometry {reg.item():.4f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50)
