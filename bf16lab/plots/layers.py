"""Which modules a point of a figure stands for, so that a click can select them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote


def tag(modules: Iterable[str]) -> str:
    """A point's `customdata`. It holds no markup. The root is no layer, so it has no tag."""
    return " ".join(quote(module, safe="", errors="replace") for module in modules if module)


def untag(text: str) -> tuple[str, ...]:
    return tuple(map(unquote, text.split()))


def is_inside(module: str, layers: Iterable[str]) -> bool:
    return any(module == layer or module.startswith(f"{layer}.") for layer in layers)


def as_patterns(layers: Collection[str], known: Collection[str]) -> list[str]:
    """For `keep_fp32`: repeats of one layer become globs, where those match no other of the `known` modules."""
    groups = defaultdict(list)
    for layer in layers:
        groups[re.sub(r"(?<=\.)\d+(?=\.)", lambda digits: "?" * len(digits[0]), layer)].append(layer)
    patterns = []
    for glob, members in groups.items():
        exact = len(members) > 1 and {path for path in known if fnmatchcase(path, glob)} == set(members)
        patterns += [glob] if exact else members
    return patterns
