"""Commands on single models: `sample` and `export`."""

import argparse
from pathlib import Path


def register(commands: argparse._SubParsersAction) -> None:
    sample = commands.add_parser("sample", help="generate from a model", description="Generate from a model.")
    sample.set_defaults(handler=_sample)
    sample.add_argument("model", metavar="MODEL", help="an exported folder, a finished run, or a Hub id")
    sample.add_argument("overrides", metavar="key=value", nargs="*", help="sampler settings, such as nfe=16")
    sample.add_argument(
        "--prompt", metavar="TEXT", action="append", required=True, help="a question; may be repeated"
    )
    sample.add_argument("--seed", type=int, default=0)
    sample.add_argument("--raw", action="store_true", help="do not wrap the prompt in the model's template")
    sample.add_argument("--watch", action="store_true", help="show the text settling, step by step")
    sample.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto")

    export = commands.add_parser(
        "export",
        help="write a checkpoint as a model folder",
        description="Write a checkpoint as a model folder.",
    )
    export.set_defaults(handler=_export)
    export.add_argument("run", metavar="RUN", type=Path, help="a run's output folder")
    export.add_argument("--out", metavar="DIR", type=Path, help="default: RUN/exports/step-N-ema-D")
    export.add_argument("--step", metavar="N", type=int, help="default: the newest checkpoint")
    export.add_argument(
        "--ema", metavar="D", type=float, help="a decay, or 0 for the raw weights (default: the first)"
    )


def _sample(args: argparse.Namespace) -> None:
    import flowlm
    from flowlm.methods.elf_sampling import SamplerConfig
    from flowlm_launch.recipe_files import apply_override
    from flowlm_launch.watch import printable, show_settling

    sampler: dict = {}
    for override in args.overrides:
        apply_override(sampler, override.removeprefix("sampler."), SamplerConfig)
    model = flowlm.load(args.model, precision=args.precision)
    model.sampler_config(sampler)
    options = {"seed": args.seed, "template": not args.raw, **sampler}
    if args.watch:
        for prompt in args.prompt:
            show_settling(model.watch(prompt, **options))
    else:
        print("\n\n".join(printable(text.strip()) for text in model.generate(args.prompt, **options)))


def _export(args: argparse.Namespace) -> None:
    from flowlm.run_folder import RunFolder
    from flowlm_launch.run_weights import checkpoint_weights, export_checkpoint

    run = RunFolder(args.run)
    source = checkpoint_weights(run, args.step, args.ema).source
    folder = args.out or run.path / "exports" / f"step-{source['step']}-ema-{source['ema']:g}"
    export_checkpoint(run, folder, source["step"], source["ema"])
    print(folder)
