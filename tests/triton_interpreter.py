"""Makes Triton's interpreter compute what a GPU does, in the three places where it does not."""

import functools

import numpy as np
import torch


@functools.cache
def mend():
    import triton.language as tl
    from triton.runtime import interpreter

    builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    dot, cast, patch_tensor = builder.create_dot, builder.cast_impl, interpreter._patch_lang_tensor

    def widen(x):
        """It holds bfloat16 as integers, and would multiply those."""
        if x.dtype.scalar != tl.bfloat16:
            return x
        return Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_to_nearest(self, x, dtype):
        """It truncates to bfloat16."""
        if (x.dtype.scalar, dtype.scalar) != (tl.float32, tl.bfloat16):
            return cast(self, x, dtype)
        return Handle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def patch_index(tensor, scope):
        """Triton 3.6 reads a run-time loop bound in a way that numpy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    builder.cast_impl = cast_to_nearest
    interpreter._patch_lang_tensor = patch_index
