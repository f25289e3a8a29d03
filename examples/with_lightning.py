"""The isometry loss under Lightning: python examples/with_lightning.py [STEPS]"""

import sys

import lightning
import torch
import torch.nn.functional as F
from toy_problem import make_batches, make_unet

import isofast


class Diffusion(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.unet = make_unet()
        self.iso = isofast.IsometryLoss(self.unet)  # adds nothing to the checkpoint

    def training_step(self, batch: list[torch.Tensor], step: int) -> torch.Tensor:
        x_t, t, noise = batch
        output, reg = self.iso.with_output(x_t, t)
        denoising = F.mse_loss(output.sample, noise)
        self.print(f"step {step}: denoising {denoising.item():.4f}, isometry {reg.item():.4f}")
        return denoising + 0.01 * reg

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main(steps: int) -> None:
    trainer = lightning.Trainer(
        max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(Diffusion(), make_batches(steps))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50)
