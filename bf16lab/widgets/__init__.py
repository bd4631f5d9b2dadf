"""Controls in, figures out. Whatever a widget does is one library call that a script can make too."""

from bf16lab.widgets.dashboard import Dashboard
from bf16lab.widgets.explorer import FormatExplorer

__all__ = ["Dashboard", "FormatExplorer"]
