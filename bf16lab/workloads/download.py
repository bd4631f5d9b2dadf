"""Get a model's files from the Hugging Face hub: data only, never pickles or code."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from bf16lab.core.messages import brief

_FILES = ["*.json", "model*.safetensors", "vocab.txt", "merges.txt", "*.model"]
_ANSWER_S = 8.0


def fetch(name: str) -> Path:
    """The local folder that holds the model. Without the hub, it is an earlier download."""
    from huggingface_hub import model_info, snapshot_download

    download = partial(snapshot_download, name, allow_patterns=_FILES, ignore_patterns=["*/*"])
    try:
        try:
            model_info(name, timeout=_ANSWER_S)  # The download itself would wait for ever.
        except Exception:
            with suppress(Exception):
                return Path(download(local_files_only=True))
            raise
        return Path(download())
    except Exception as error:
        raise OSError(
            f"Could not get {name!r} from the Hugging Face hub. Check the name, your access to it "
            f"and the network, or give a local folder. ({brief(error)})"
        ) from error
