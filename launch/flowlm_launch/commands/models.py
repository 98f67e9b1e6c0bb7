"""Commands on single models: `sample`, `export` and `import`."""

import argparse
from pathlib import Path

from flowlm.errors import FlowlmError


def register(commands: argparse._SubParsersAction) -> None:
    sample = commands.add_parser("sample", help="generate from a model", description="Generate from a model.")
    sample.set_defaults(handler=_sample)
    sample.add_argument("model", metavar="MODEL", help="an exported folder, a finished run, or a Hub id")
    sample.add_argument("overrides", metavar="key=value", nargs="*", help="sampler settings, such as nfe=16")
    sample.add_argument(
        "--prompt", metavar="TEXT", action="append", help="a question, or a text to continue; may be repeated"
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

    summary = "turn one of the authors' checkpoints into a model folder"
    importing = commands.add_parser("import", help=summary, description=f"{summary.capitalize()}.")
    importing.set_defaults(handler=_import)
    importing.add_argument(
        "file", metavar="FILE", type=Path, help="an ELF or ELF-REG file, or LangFlow's folder"
    )
    importing.add_argument("overrides", metavar="key=value", nargs="*", help="changes to the recipe")
    importing.add_argument(
        "--recipe",
        required=True,
        help="the run it came from, such as gsm8k-l-reg: the file names no encoder, tokenizer or template",
    )
    importing.add_argument("--out", metavar="DIR", type=Path, help="default: models/RECIPE")
    importing.add_argument(
        "--ema", metavar="D", type=float, help="a decay, or 0 for the raw weights (default: the slowest)"
    )


def _sample(args: argparse.Namespace) -> None:
    import flowlm
    from flowlm_launch.recipe_files import apply_overrides
    from flowlm_launch.watch import printable, show_settling

    model = flowlm.load(args.model, precision=args.precision)
    if args.prompt is None and model.spec.text.rows == "pairs":
        raise FlowlmError("this model answers prompts; give one with --prompt")
    prompts, sampler = args.prompt or [""], dict[str, object]()
    apply_overrides(
        sampler, [word.removeprefix("sampler.") for word in args.overrides], type(model.spec.sampler)
    )
    model.sampler_config(sampler)
    options = {"seed": args.seed, "template": not args.raw, **sampler}
    if args.watch:
        for prompt in prompts:
            show_settling(model.watch(prompt, **options))
    else:
        print("\n\n".join(printable(text.strip()) for text in model.generate(prompts, **options)))


def _export(args: argparse.Namespace) -> None:
    from flowlm.run_folder import RunFolder
    from flowlm_launch.run_weights import checkpoint_weights, export_checkpoint

    run = RunFolder(args.run)
    source = checkpoint_weights(run, args.step, args.ema).source
    folder = args.out or run.path / "exports" / f"step-{source['step']}-ema-{source['ema']:g}"
    export_checkpoint(run, folder, source["step"], source["ema"])
    print(folder)


def _import(args: argparse.Namespace) -> None:
    from flowlm_launch.commands.stages import experiment_of
    from flowlm_launch.importing import import_checkpoint

    folder = args.out or Path("models") / Path(args.recipe).stem
    if args.out is None and folder.exists():
        raise FlowlmError(f"{folder} exists; name it with --out to replace it, or choose another folder")
    import_checkpoint(experiment_of(args), args.file, args.ema, folder)
    print(folder)
