"""The loss without isofast: from the paper's literal definition, and from stock double backward."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def features_of(model, name="mid_block"):
    """The map from a model's arguments to the first output of its submodule `name`."""

    def encoder(*args, **kwargs):
        found = []
        hook = model.get_submodule(name).register_forward_hook(lambda _, __, out: found.append(out))
        with hook, sdpa_kernel(SDPBackend.MATH):
            model(*args, **kwargs)
        return found[0] if isinstance(found[0], torch.Tensor) else found[0][0]

    return encoder


def literal_traces(encoder, x, probes, metric):
    """Hutchinson's Tr R and Tr R² at one sample, from the chart, G and the dense Jacobian."""
    point, r = x.flatten(), x.norm()
    if metric == "ambient":
        z, g, inverse = point, 1.0, lambda z: z
    else:
        z = r * point[:-1] / (r - point[-1])
        g = 4 * r**4 / (z @ z + r**2) ** 2 if metric == "sphere" else 1.0

        def inverse(z):
            return torch.cat([2 * r**2 * z, (r * (z @ z - r**2))[None]]) / (z @ z + r**2)

    def in_chart(z):
        return encoder(inverse(z).view(1, *x.shape)).flatten()

    jacobian = torch.autograd.functional.jacobian(in_chart, z, create_graph=True)
    distortion = jacobian.T @ jacobian / g
    return torch.stack([((probes @ distortion) * probes).sum(1), (probes @ distortion).square().sum(1)]).mean(
        1
    )


def stock_traces(encoder, x, v):
    """The sphere's two traces for each sample, with the JVP by the double-backward trick."""
    unit = torch.nn.functional.normalize(x.flatten(1))
    normal = unit - torch.eye(unit.shape[1], dtype=x.dtype, device=x.device)[-1]
    u = torch.nn.functional.pad(v, (0, 1)) - normal * (unit[:, :-1] * v).sum(1, True) / (1 - unit[:, -1:])
    point = x.clone().requires_grad_()
    h = encoder(point)
    dummy = torch.zeros_like(h, requires_grad=True)
    [pulled] = torch.autograd.grad(h, point, dummy, create_graph=True)
    [b] = torch.autograd.grad(pulled, dummy, u.view_as(x), create_graph=True)
    c = torch.autograd.grad(h, point, b, create_graph=True)[0].flatten(1)
    return torch.stack([b.flatten(1).square().sum(1), c.square().sum(1) - (c * unit).sum(1).square()])


def ratio(traces, active=None):
    """The loss from per-sample traces of shape (2, batch)."""
    active = torch.ones(traces.shape[1], dtype=torch.bool) if active is None else active
    trace, trace_squared = traces[:, active].mean(1)
    return trace_squared / trace**2 * int(active.sum()) / len(active)


def stock_loss(unet, x, t, probes, **kwargs):
    """What `IsometryLoss(unet)(x, t, probes=probes)` should be."""
    encoder = features_of(unet)
    traces = [stock_traces(lambda x: encoder(x, t, **kwargs), x, v) for v in probes]
    return ratio(torch.stack(traces).mean(0), t >= 500)


def gradients(loss, model, *inputs):
    sources = [p for p in model.parameters() if p.requires_grad] + list(inputs)
    return torch.autograd.grad(loss, sources, materialize_grads=True)


def slope(loss, model, step=1e-5):
    """The derivative of `loss()` along a random direction of the weights: by autograd, and by differences."""
    weights = [p for p in model.parameters() if p.requires_grad]
    direction = [torch.randn_like(p) for p in weights]
    exact = sum((g * d).sum() for g, d in zip(gradients(loss(), model), direction, strict=True))
    values = []
    for move in step, -2 * step, step:
        with torch.no_grad():
            torch._foreach_add_(weights, direction, alpha=move)
        values.append(loss().item())
    return exact.item(), (values[0] - values[1]) / (2 * step)
