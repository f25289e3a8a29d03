"""A small UNet with guided-diffusion's layout, key names and arithmetic, using nothing from diffusers."""

import torch
import torch.nn.functional as F
from torch import nn


def conv(before, after, stride=1):
    return nn.Conv2d(before, after, 3, stride, padding=1)


def double(x):
    return x.repeat_interleave(2, 2).repeat_interleave(2, 3)


def halve(x):
    return F.avg_pool2d(x, 2)


class Residual(nn.Module):
    def __init__(self, before, after, embedding, scale_shift, resize=lambda x: x):
        super().__init__()
        self.resize, self.scale_shift = resize, scale_shift
        self.in_layers = nn.Sequential(nn.GroupNorm(32, before), nn.SiLU(), conv(before, after))
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(embedding, after * (1 + scale_shift)))
        self.out_layers = nn.Sequential(nn.GroupNorm(32, after), nn.SiLU(), nn.Identity(), conv(after, after))
        self.skip_connection = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x, time):
        h = self.in_layers[2](self.resize(self.in_layers[:2](x)))
        time = self.emb_layers(time)[:, :, None, None]
        if self.scale_shift:
            channels = h.shape[1]
            h = self.out_layers[0](h) * (1 + time[:, :channels]) + time[:, channels:]
        else:
            h = self.out_layers[0](h + time)
        return self.skip_connection(self.resize(x)) + self.out_layers[1:](h)


class SelfAttention(nn.Module):
    def __init__(self, channels, head_width, order):
        super().__init__()
        self.width, self.order = head_width, order
        self.norm = nn.GroupNorm(32, channels)
        self.qkv = nn.Conv1d(channels, 3 * channels, 1)
        self.proj_out = nn.Conv1d(channels, channels, 1)

    def forward(self, x, time):
        rows, channels, heads = self.qkv(self.norm(x.flatten(2))), x.shape[1], []
        for first in range(0, channels, self.width):
            start, gap = (3 * first, self.width) if self.order == "legacy" else (first, channels)
            q, k, v = (rows.narrow(1, start + i * gap, self.width) for i in range(3))
            heads.append(v @ (k.mT @ q / self.width**0.5).softmax(1))
        return x + self.proj_out(torch.cat(heads, 1)).view_as(x)


class Down(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.op = conv(channels, channels, stride=2)

    def forward(self, x, time):
        return self.op(x)


class Up(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = conv(channels, channels)

    def forward(self, x, time):
        return self.conv(double(x))


class Block(nn.ModuleList):
    def forward(self, x, time):
        for layer in self:
            x = layer(x, time)
        return x


class GuidedUNet(nn.Module):
    """The same weights on every call. `attend` lists the levels that have attention."""

    @torch.random.fork_rng(devices=[])
    def __init__(
        self,
        widths=(32, 64),
        attend=(1,),
        depth=1,
        head_width=64,
        order="legacy",
        scale_shift=True,
        resnet_resize=True,
        outputs=6,
        heads=None,
    ):
        super().__init__()
        torch.manual_seed(2)
        base, last = widths[0], len(widths) - 1

        def residual(before, after, **resize):
            return Residual(before, after, 4 * base, scale_shift, **resize)

        def attention_of(channels):
            return SelfAttention(channels, channels // heads if heads else head_width, order)

        def stage(before, level):
            attention = [attention_of(widths[level])] if level in attend else []
            return Block([residual(before, widths[level]), *attention])

        self.time_embed = nn.Sequential(nn.Linear(base, 4 * base), nn.SiLU(), nn.Linear(4 * base, 4 * base))
        self.input_blocks, skips = nn.ModuleList([nn.Sequential(conv(3, base))]), [base]
        for level, width in enumerate(widths):
            for _ in range(depth):
                self.input_blocks.append(stage(skips[-1], level))
                skips.append(width)
            if level < last:
                down = residual(width, width, resize=halve) if resnet_resize else Down(width)
                self.input_blocks.append(Block([down]))
                skips.append(width)
        attention = attention_of(width)
        self.middle_block = Block([residual(width, width), attention, residual(width, width)])
        self.output_blocks = nn.ModuleList()
        for level in range(last, -1, -1):
            for _ in range(depth + 1):
                self.output_blocks.append(stage(width + skips.pop(), level))
                width = widths[level]
            if level:
                up = residual(width, width, resize=double) if resnet_resize else Up(width)
                self.output_blocks[-1].append(up)
        self.out = nn.Sequential(nn.GroupNorm(32, base), nn.SiLU(), conv(base, outputs))
        for norm in self.modules():  # at their defaults, two swapped norms would go unnoticed
            if isinstance(norm, nn.GroupNorm):
                nn.init.normal_(norm.weight, 1, 0.2)
                nn.init.normal_(norm.bias, 0, 0.2)

    def forward(self, x, t):
        half = self.time_embed[0].in_features // 2
        phase = t[:, None] * 10000 ** (-torch.arange(half) / half)
        time = self.time_embed(torch.cat([phase.cos(), phase.sin()], 1))
        skips = [self.input_blocks[0](x)]
        for block in self.input_blocks[1:]:
            skips.append(block(skips[-1], time))
        h = self.middle_block(skips[-1], time)
        for block in self.output_blocks:
            h = block(torch.cat([h, skips.pop()], 1), time)
        return self.out(h)
