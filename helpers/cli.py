"""The `planning-circuits` command. Heavy imports wait until the arguments are read."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="planning-circuits", description="Study how small transformers plan shortest paths."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    reproduce = commands.add_parser("reproduce", help="regenerate the figures, claims and report")
    reproduce.add_argument("--out", type=Path, default="results", help="default: %(default)s")
    reproduce.add_argument(
        "--preset", choices=("smoke", "quick", "full", "original"), help="train new models first"
    )

    sweep = commands.add_parser("sweep", help="train and test a model at each point of a grid")
    sweep.add_argument("grid", type=Path, help="a YAML file, or a shipped grid's name: depth, ...")
    sweep.add_argument("--out", type=Path, help="default: results/sweeps/NAME")
    sweep.add_argument("--executor", choices=("local", "slurm"), default="local")
    sweep.add_argument("--workers", type=int, default=0, help="runs at once; default: one a core")
    sweep.add_argument(
        "--slurm", nargs="*", default=[], metavar="OPTION=VALUE", help="for sbatch: partition=cpu"
    )

    bench = commands.add_parser("bench", help="time training and patching against TransformerLens")
    bench.add_argument("--out", type=Path, default="results", help="default: %(default)s")
    bench.add_argument(
        "--headline",
        type=float,
        default=0,
        metavar="MINUTES",
        help="also plot accuracy against time: `quick`, and `original` for about this long",
    )
    bench.add_argument("--scaling", action="store_true", help="also patch 1,000 and 10,000 pairs")
    return parser


def _sweep(args: argparse.Namespace) -> int:
    from helpers import files
    from helpers.running import sweep

    if args.workers < 0 or not all("=" in option for option in args.slurm):
        raise ValueError("Give --workers as 0 or more, and each --slurm option as OPTION=VALUE.")
    shipped = files.ROOT / "data" / "sweeps" / f"{args.grid.name}.yaml"
    grid = shipped if not args.grid.is_file() and shipped.is_file() else args.grid
    out = args.out or Path("results", "sweeps", grid.stem)
    slurm = dict(option.lstrip("-").split("=", 1) for option in args.slurm)
    table = sweep.sweep(grid, out, args.executor, args.workers, slurm)
    failed = table["run"][table["status"] != "done"]
    for name in failed:
        error = out / name / "error.txt"
        reason = error.read_text(encoding="utf-8") if error.exists() else "it was stopped."
        print(f"{name} failed: {reason}", file=sys.stderr)
    print(f"{len(table) - len(failed)} of {len(table)} runs finished. See {out / 'results.csv'}")
    return 1 if len(failed) else 0


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    from helpers.running import runner

    try:
        if args.command == "sweep":
            return _sweep(args)
        if args.command == "reproduce":
            runner.reproduce(args.out, args.preset)
        else:
            from helpers.running import bench

            bench.report(args.out, args.headline, args.scaling)
    except (ValueError, OSError, runner.NotebookError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes any training.", file=sys.stderr)
        return 130
    return 0
