"""`isofast sample`: a sheet of images, or a folder of them."""

import argparse
import math

from isofast.cli import _figure, _options, _sampling

_COUNT = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--count",
        type=_options.positive,
        help=f"images (default: {_COUNT}, rounded up to whole turns of the prompts or labels; all --latents)",
    )
    parser.add_argument("--seed", type=_options.natural, default=0, help="(default: 0)")
    parser.add_argument("--start", type=_options.natural, default=0, help="first image's number (default: 0)")
    parser.add_argument(
        "--latents", type=_options.path, help="a file from `isofast invert`, in place of noise"
    )
    parser.add_argument("--eta", type=float, help="noise at each step, 0 to 1 (default: 0; for an LCM, 1)")
    parser.add_argument("--columns", type=_options.positive, help="images in a row (default: 8 or more)")
    _options.add_output(parser, "samples.png", "a picture, or a folder for one PNG an image", parse=str)
    _options.add_model(parser)
    _options.add_condition(parser)
    _sampling.add_sampler(parser)
    _figure.add_text(parser)


def run(args: argparse.Namespace) -> None:
    _options.check_limits(args)

    import torch
    from tqdm.auto import tqdm

    from isofast.cli import _wording
    from isofast.diffusion import Latents, get_default_eta, noise, sample
    from isofast.io.pictures import sheet_rows

    saved = Latents.load(args.latents) if args.latents else None
    stop = args.start + args.count if args.count else len(saved.values) if saved else args.start + _COUNT
    if saved and not args.start < stop <= len(saved.values):
        raise ValueError(f"{args.latents} holds only latents 0 to {len(saved.values) - 1}")
    numbers, figure = range(args.start, stop), _figure.Figure(args, args.output)
    options = _sampling.sampling(args, saved) | {"eta": args.eta, "seed": args.seed}
    figure.claim(numbers)

    model = _options.load_model(args, args.model)
    flags = _options.condition_flags(args, model)
    period = len(flags.get(f"{model.takes}", [None]))
    if saved:
        flags = _sampling.briefly(_sampling.entries(_sampling.stored(saved) | flags, range(stop)))
    elif not args.count and _COUNT % period:
        numbers = range(args.start, args.start + math.ceil(_COUNT / period) * period)
        figure.claim(numbers)
    model = _options.told(model, flags)
    if not figure.is_folder:
        rows = sheet_rows(numbers, args.columns, period)
        lengths = [len(row) for row in rows.values()]
        figure.arrange(len(rows), lengths[0])
        figure.check_size(model.image_shape)

    kept = []
    with tqdm(total=len(numbers), unit=" images", leave=False) as bar:
        for start in numbers[:: args.batch_size]:
            count = min(args.batch_size, numbers.stop - start)
            latents = saved.values[start : start + count] if saved else noise(model, count, args.seed, start)
            images = sample(model, latents, start=start, **options).cpu()
            if figure.is_folder:
                figure.save_frames({"": images}, start)
            else:
                kept.append(images)
            bar.update(count)
    if not figure.is_folder:
        shared, each = _wording.conditions(model, numbers)
        source = args.latents.name if saved else f"seed {args.seed}"
        steps = _wording.steps(model, options["steps"], options["depth"])
        eta = get_default_eta(model, latents) if args.eta is None else args.eta
        title = _wording.joined(args.model, shared, source, steps, f"η = {eta:g}")
        captions = [each[i : i + lengths[0]] for i in range(0, len(each), lengths[0])]
        figure.save(torch.cat(kept).split(lengths), list(rows), (), title, captions)
    print(f"wrote {figure.path}")
