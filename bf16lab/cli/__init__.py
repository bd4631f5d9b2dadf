"""The `bf16lab` command. Each subcommand is one library call."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from bf16lab.cli.arguments import parser
from bf16lab.cli.lab import open_lab
from bf16lab.core.messages import explain

MISSED, ERROR, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `bf16lab` command.

    Args:
        argv: Its arguments. By default, those of this process.

    Returns:
        The exit code.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if words[:1] == ["lab"] and "--" in words else len(words)
    options = parser().parse_args(words[:end])
    try:
        if options.command == "lab":
            return open_lab(options.folder, words[end + 1 :], start=not options.copy_only)
        from bf16lab.cli import commands  # Here, so that `--help` and `lab` do not wait for torch.

        with redirect_stdout(sys.stderr):  # What a model prints must not spoil the JSON.
            answer = getattr(commands, options.command)(options)
        print(json.dumps(answer.data, indent=1, allow_nan=False) if options.json else answer.text, flush=True)
        for write in answer.writes:
            print(f"Wrote {write()}", file=sys.stderr)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if getattr(options, "traceback", False):
            sys.excepthook(type(error), error, error.__traceback__)
        print(f"bf16lab: {explain(error)}", file=sys.stderr)
        return ERROR
    for miss in answer.misses:
        print(f"Missed: {miss}", file=sys.stderr)
    return MISSED if answer.misses else 0
