"""Ops with two derivatives.

Each is right under backward, double backward, forward mode, backward through a JVP, forward over reverse
and their `torch.func` forms. Under `vmap`, two nested JVPs or a third derivative, an op runs its plain
definition. `isofast.ops.pairs` has the same ops on explicit pairs, for the rest of the package.
"""

from isofast.ops._attention import attention
from isofast.ops._group_norm import group_norm_silu
from isofast.ops._layer_norm import layer_norm, rms_norm
from isofast.ops._sphere.chart import chart, chart_inverse, chart_metric

__all__ = ["attention", "chart", "chart_inverse", "chart_metric", "group_norm_silu", "layer_norm", "rms_norm"]
