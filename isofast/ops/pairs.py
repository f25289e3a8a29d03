"""What the rest of isofast uses of the ops: their forms on explicit pairs, and the means to define more."""

from isofast.ops import _backend as backend
from isofast.ops import _constant as constant
from isofast.ops import _sphere as sphere
from isofast.ops._accumulation import chain_gradients
from isofast.ops._activation import GELU, GELU_TANH, SILU, activation
from isofast.ops._attention import attend, softmax
from isofast.ops._autograd import call
from isofast.ops._bilinear import Conv, linear
from isofast.ops._concatenation import concatenate, split
from isofast.ops._gate import add_gated
from isofast.ops._group_norm import group_norm
from isofast.ops._layer_norm import row_norm
from isofast.ops._layer_norm.rotary import rotary_norm
from isofast.ops._residual import residual_add
from isofast.ops._rule import Dual, Rule, Saved, Tensors
from isofast.ops._tuner import is_enabled as is_tuning_enabled

__all__ = [
    "GELU",
    "GELU_TANH",
    "SILU",
    "Conv",
    "Dual",
    "Rule",
    "Saved",
    "Tensors",
    "activation",
    "add_gated",
    "attend",
    "backend",
    "call",
    "chain_gradients",
    "concatenate",
    "constant",
    "group_norm",
    "is_tuning_enabled",
    "linear",
    "residual_add",
    "rotary_norm",
    "row_norm",
    "softmax",
    "sphere",
    "split",
]
