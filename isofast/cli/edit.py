"""`isofast edit`: for each model, a strip along one direction of its local basis, or a grid along two."""

import argparse

from isofast.cli import _figure, _options, _sampling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    natural = _options.natural
    source.add_argument("--seed", type=natural, default=0, help="edit an image of this seed (default: 0)")
    source.add_argument("--image", type=_options.path, help="edit a photograph")
    source.add_argument("--latents", type=_options.path, help="edit a latent from `isofast invert`")
    parser.add_argument("--index", type=natural, default=0, help="which of --seed or --latents (default: 0)")
    parser.add_argument(
        "--directions", type=natural, nargs="+", default=[0], help="one or two, 0 the strongest (default: 0)"
    )
    parser.add_argument(
        "--distance", type=float, default=1.5, help="arc length each way, in noise deviations (default: 1.5)"
    )
    parser.add_argument("--frames", type=_options.positive, default=7, help="images a direction (default: 7)")
    parser.add_argument("--timestep", type=float, help="of the basis (default: where sampling starts)")
    _options.add_output(parser, "edit.png", "a picture, or a folder for one PNG a frame", parse=str)
    _options.add_model(parser, several=True)
    _options.add_condition(parser, "Of several values, --index picks one, as in `isofast sample`.")
    _sampling.add_sampler(parser)
    _sampling.add_inversion(parser)
    _figure.add_text(parser)


def run(args: argparse.Namespace) -> None:
    _options.check_limits(args)

    from torch import Tensor

    from isofast.cli import _wording
    from isofast.diffusion import is_strided, restore_sampler, timesteps
    from isofast.geometry import Basis, edit, local_basis

    if len(args.directions) > 2 or args.frames < 2 or not 0 < args.distance < float("inf"):
        raise ValueError(
            "an edit needs one or two --directions, two or more --frames and a --distance over 0"
        )
    files = [args.image] if args.image else []
    figure, block = _figure.Figure(args, args.output, files), args.frames ** (len(args.directions) - 1)
    figure.plan(len(args.model) * block, args.frames, block)
    distances = [args.distance * (2 * i / (args.frames - 1) - 1) for i in range(args.frames)]

    rows: list[Tensor] = []
    firsts: dict[tuple[int, ...], Basis] = {}  # of each shape
    times = []
    for name in args.model:
        model = _options.load_model(args, name)
        figure.check_size(model.image_shape)
        if (timestep := args.timestep) is not None:
            model.schedule.check(timestep)
        flags = _options.condition_flags(args, model)
        flags = _sampling.for_each(flags, 1, "") if files else _sampling.entries(flags, [args.index])
        latent, (source,), model, options = _sampling.choose(
            args, model, flags, files, [args.seed], [args.index]
        )
        model = restore_sampler(model, latent)
        if timestep is None:
            timestep = timesteps(model, options["steps"], options["depth"], is_strided(latent))[0]
        count = max(args.directions) + 1
        basis = local_basis(
            model, latent, count, timestep=timestep, batch_size=args.batch_size, progress=True
        )
        basis = basis.matched(firsts.setdefault(model.latent_shape, basis))
        images = edit(model, latent, basis.directions[args.directions], distances, **options).cpu()
        rows += images.reshape(block, args.frames, *model.image_shape)
        times.append(f"t = {timestep:.4g}")
        shared = _wording.conditions(model, [0])[0]
        whose = f" of {name}" if len(args.model) > 1 else ""
        print(f"singular values{whose} at {times[-1]}:", *(f"{value:.4g}" for value in basis.values))
        del model  # before the next one is loaded

    # The title says what all models share, and the rows' labels the rest.
    columns, *second = (
        [f"v{number} {distance:+.2f}" for distance in distances] for number in args.directions
    )
    one_model, one_time = len(args.model) == 1, len(set(times)) == 1
    labels = [
        _wording.joined("" if one_model else name, "" if one_time else time, along)
        for name, time in zip(args.model, times, strict=True)
        for along in (second[0] if second else [""])
    ]
    at = f"local basis at {times[0]}" if one_time else "local basis"
    figure.save(
        rows, labels, columns, _wording.joined(args.model[0] if one_model else "", source, shared, at)
    )
    print(f"wrote {figure.path}")
