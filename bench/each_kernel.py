"""Launches each of isofast's GPU kernels on ragged sizes, in every order, for compute-sanitizer."""

import torch

from isofast import ops
from isofast.ops import doctor

LIBRARY_OPS = ("conv", "linear")
WIDE = 5000  # a row that LayerNorm takes in pieces


def main():
    checks = [check for name, check in doctor.CHECKS.items() if name not in LIBRARY_OPS]
    norm, layer_norm = doctor.CHECKS["GroupNorm+SiLU"], doctor.CHECKS["LayerNorm"]
    checks.append(norm._replace(shapes=[(1, 64, 23, 19), *norm.shapes[1:]]))  # too large for one launch
    wide = {"op": lambda x, *affine: ops.layer_norm(x, WIDE, *affine), "definition": lambda x, *_: x}
    checks.append(layer_norm._replace(shapes=[(3, WIDE), (WIDE,), (WIDE,)], **wide))
    for check in checks:
        doctor._derivatives(check.op, doctor._inputs(check, torch.device("cuda"), torch.bfloat16, seed=0))
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
