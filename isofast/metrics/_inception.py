"""The features behind FID."""

import io
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import Inception3

from isofast.io.images import to_uint8
from isofast.metrics._lpips import rgb
from isofast.metrics._weights import Source, extra, find_weights, load_strictly, mismatch

FID_INCEPTION = "FID Inception"
_EXPECTED = "the FID Inception or torchvision's Inception v3"


class Inception(nn.Module):
    """2048 features of each image in [-1, 1], after rounding it to 8 bits as a saved file would be.

    `weights` holds the FID Inception (2015-12-05) or, as a stand-in, torchvision's Inception v3: a file,
    `hf:OWNER/NAME`, or None for torch-fidelity's download of the former.
    """

    def __init__(self, weights: Source = None) -> None:
        super().__init__()
        fidelity = extra("torch_fidelity.feature_extractor_inceptionv3")
        state, published = find_weights(weights, fidelity.URL_INCEPTION_V3, "--inception-weights")
        if len(state.get("fc.bias", ())) == 1008:
            self.label = FID_INCEPTION
            # torch-fidelity unpickles whatever it is given, so it gets tensors that were already read.
            checked = io.BytesIO()
            torch.save(state, checked)
            checked.seek(0)
            try:
                self.net = fidelity.FeatureExtractorInceptionV3("inception", ["2048"], checked)
            except RuntimeError as error:
                raise mismatch(error, weights, _EXPECTED) from error
        else:
            self.label = "ImageNet Inception v3"
            with torch.device("meta"):
                self.net = Inception3(aux_logits=False, init_weights=False)
            self.net.fc = nn.Identity()
            state = {key: value for key, value in state.items() if not key.startswith(("AuxLogits.", "fc."))}
            load_strictly(self.net, state, weights, _EXPECTED)
        self.stand_in = None if published else f"{self.label} from {weights}, not the published FID file"
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Always in eval mode: with batch statistics, an image's features would depend on its batch."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        pixels = to_uint8(rgb(images))
        if self.label == FID_INCEPTION:
            return self.net(pixels)[0]
        return self.net(F.interpolate(pixels / 127.5 - 1, (299, 299), mode="bilinear"))
