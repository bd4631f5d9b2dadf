"""The command's options. One that is left out keeps the library's default."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from bf16lab import __version__
from bf16lab.core.recipe import Recipe

_EXITS = "Exit codes: 0, done; 1, a limit was missed or a recipe failed; 2, bad input or an error."


def _recipe(label: str) -> Recipe:
    try:
        return Recipe.parse(label)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _target(text: str) -> Path:
    """A file to write. It is checked now, and not after minutes of measuring."""
    path = Path(text).expanduser()
    if path.is_dir():
        raise ArgumentTypeError(f"{text} is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise ArgumentTypeError(f"There is no folder {path.parent}.")
    return path


def _amount(text: str) -> float:
    try:
        if (value := float(text)) >= 0:
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"Expected a number, 0 or more, such as 0.01, not {text!r}.")


def _workload_options(add: Callable[..., object]) -> None:
    add("workload", help="a sample such as resnet18, hf:OWNER/NAME, a model's folder, or FILE.py:FUNCTION")
    add("--batch", type=int, metavar="N", help="samples in one call")
    add("--data", metavar="PATH", help="a text file, an image folder or a Criteo log")
    add("--pretrained", action="store_true", default=None, help="download a sample's trained weights")
    add("--length", type=int, metavar="N", help="tokens in a sequence")
    add("--table-rows", type=int, metavar="N", help="rows in each of DLRM's tables")
    add("--device", help="cpu or cuda")
    add("--threads", type=int, metavar="N", help="CPU threads for one call")


def _study_options(add: Callable[..., object]) -> None:
    add("--min-speedup", type=_amount, metavar="X", help="exit with 1 if the speedup is less")
    add("--save", type=_target, metavar="FILE", help="write the study, as JSON")
    add("--report", type=_target, metavar="FILE", help="write the report, as HTML")


def _compare_options(add: Callable[..., object], default: str) -> None:
    _workload_options(add)
    about = f'a label such as "bf16 channels_last graph"; repeat it for more (default: {default})'
    add("--recipe", type=_recipe, action="append", dest="recipes", metavar="LABEL", help=about)
    add("--task", metavar="NAME", help="what to time, such as inference (default) or training")
    add("--isa", help="run as an older CPU would: AVX2, AVX512_CORE or AVX512_CORE_BF16")
    add("--time-limit", type=_amount, metavar="S", help="the most seconds spent timing one recipe")
    add("--score-limit", type=_amount, metavar="S", help="the most seconds spent scoring one on all batches")


def parser() -> ArgumentParser:
    top = ArgumentParser("bf16lab", description="See what BF16 gains and costs here.", epilog=_EXITS)
    top.add_argument("--version", action="version", version=f"bf16lab {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def measuring(name: str, about: str) -> Callable[..., object]:
        add = commands.add_parser(name, help=about, description=about, epilog=_EXITS).add_argument
        add("--json", action="store_true", help="print JSON instead of a table")
        add("--traceback", action="store_true", help="show where an error arose")
        return add

    about = "Open the notebooks in JupyterLab."
    lab = commands.add_parser(
        "lab", help=about, description=about, epilog="Options after -- go to JupyterLab."
    )
    where = "where the notebooks are copied; a file that is there stays (default: %(default)s)"
    lab.add_argument("folder", nargs="?", type=Path, default=Path("bf16lab-notebooks"), help=where)
    lab.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")

    measuring("hardware", "Say which formats this machine runs natively.")

    add = measuring("compare", "Measure recipes against FP32.")
    _compare_options(add, "the standard ladder")
    add("--tables", nargs="*", metavar="NAME", help="of ops, conversions and errors; none is quickest")
    add("--instances", type=int, metavar="N", help="run this many pinned processes at once")
    add("--budget", type=_amount, metavar="E", help="exit with 1 if the relative error is more")
    _study_options(add)

    add = measuring("tune", "Find the fastest recipe within an error budget.")
    _workload_options(add)
    add("--metric", help="relative (default), centred, kl or top1")
    add(
        "--budget", type=_amount, metavar="E", help="exit with 1 if no low precision meets it (default: 0.01)"
    )
    add(
        "--precision",
        action="append",
        dest="precisions",
        metavar="NAME",
        help="try only this; repeat it for more",
    )
    add("--time-limit", type=_amount, metavar="S", help="the most seconds for the search")
    _study_options(add)

    add = measuring("sweep", "Compare at several batch sizes or numbers of instances.")
    _compare_options(add, "fused BF16")
    add("--batches", type=int, nargs="+", metavar="N")
    add("--instances", type=int, nargs="*", metavar="N", help="with no number: each even split of the cores")
    add("--save", type=_target, metavar="FILE", help="write the sweep after each point, and resume from it")

    add = measuring("reproduce", "Run Intel's published BF16 experiment here.")
    add("--model", action="append", dest="models", metavar="NAME", help="only dlrm, bert-large or resnext101")
    add("--task", action="append", dest="tasks", metavar="NAME", help="only inference or training")
    add("--small", action="store_false", dest="full_size", help="let small models stand in")
    add("--time-limit", type=_amount, metavar="S", help="the most seconds spent timing one recipe")
    return top
