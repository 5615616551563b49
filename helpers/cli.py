"""The `planning-circuits` command. Heavy imports wait until the arguments are read."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from helpers import files


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="planning-circuits", description="Study how small transformers plan shortest paths."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    figures = commands.add_parser("figures", help="regenerate only the paper's five figures")
    figures.add_argument("--out", type=files.expand, default="results", help="default: results")

    reproduce = commands.add_parser("reproduce", help="regenerate the figures, claims and report")
    reproduce.add_argument("--out", type=files.expand, default="results", help="default: results")
    reproduce.add_argument(
        "--preset", choices=("smoke", "quick", "full", "original"), help="train new models first"
    )

    language = commands.add_parser("language", help="recompute the findings on GPT-2")
    language.add_argument("--out", type=files.expand, default="results", help="default: results")
    language.add_argument("--prosqa", type=files.expand, help="also score this ProsQA file")

    sweep = commands.add_parser("sweep", help="train and test a model at each point of a grid")
    sweep.add_argument("grid", help="a YAML file, or a shipped grid's name: depth, ...")
    sweep.add_argument("--out", type=files.expand, help="default: results/sweeps/NAME")
    sweep.add_argument("--executor", choices=("local", "slurm"), default="local")
    sweep.add_argument("--workers", type=int, default=0, help="runs at once; default: one a core")
    sweep.add_argument(
        "--slurm",
        nargs="*",
        default=[],
        metavar="OPTION[=VALUE]",
        help="for sbatch, without the dashes: partition=cpu exclusive",
    )

    # The benchmark reads its own arguments.
    commands.add_parser(
        "bench", add_help=False, help="time training and patching against TransformerLens"
    )
    return parser


def _sweep(args: argparse.Namespace) -> int:
    from helpers.running import grids, slurm, sweep, sweep_run

    if args.workers < 0:
        raise ValueError(f"--workers is {args.workers}. Give 0 or more.")
    grid = grids.find(args.grid)
    out = args.out or Path("results", "sweeps", grid.stem)
    table = sweep.sweep(grid, out, args.executor, args.workers, slurm.read_options(args.slurm))
    failed = table["run"][table["status"] != "done"]
    for name in failed:
        reason = (out / name / sweep_run.ERROR).read_text(encoding="utf-8")
        print(f"{name} failed: {reason}", file=sys.stderr)
    print(f"{len(table) - len(failed)} of {len(table)} runs finished. See {out / 'results.csv'}")
    return 1 if len(failed) else 0


def _bench(argv: Sequence[str]) -> int:
    if not (files.ROOT / "scripts" / "benchmark").is_dir():
        raise ValueError("The benchmark is not installed. Run `make bench` in a checkout.")
    sys.path.append(str(files.ROOT))
    import_module("scripts.benchmark").main(argv)
    return 0


def _run(args: argparse.Namespace, others: Sequence[str]) -> int:
    if args.command == "sweep":
        return _sweep(args)
    if args.command == "bench":
        return _bench(others)
    from helpers.running import reproduction

    if args.command == "figures":
        reproduction.figures(args.out)
    elif args.command == "language":
        reproduction.language(args.out, args.prosqa)
    else:
        reproduction.reproduce(args.out, args.preset)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, others = parser.parse_known_args(argv)
    if others and args.command != "bench":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    from helpers.running.notebooks import NotebookError

    try:
        return _run(args, others)
    except (ValueError, OSError, NotebookError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes any training.", file=sys.stderr)
        return 130
