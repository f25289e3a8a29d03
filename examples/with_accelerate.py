"""The isometry loss under accelerate: accelerate launch examples/with_accelerate.py [STEPS]"""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from toy_problem import make_batches, make_unet

import isofast


def main(steps: int) -> None:
    accelerator = Accelerator()
    unet = make_unet()
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
    unet, optimizer, batches = accelerator.prepare(unet, optimizer, make_batches(steps))
    iso = isofast.IsometryLoss(unet)  # the prepared model, so that `with_output` goes through DDP

    for step, (x_t, t, noise) in enumerate(batches):
        with accelerator.accumulate(unet):
            output, reg = iso.with_output(x_t, t)
            denoising = F.mse_loss(output.sample, noise)
            accelerator.backward(denoising + 0.01 * reg)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"step {step}: denoising {denoising.item():.4f}, isometry {reg.item():.4f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50)
