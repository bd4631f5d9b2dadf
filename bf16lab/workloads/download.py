"""Get a model's files from the Hugging Face hub: data only, never pickles or code."""

from pathlib import Path

from bf16lab.messages import brief

_FILES = ["*.json", "model*.safetensors", "vocab.txt", "merges.txt", "*.model"]


def fetch(name: str) -> Path:
    """The local folder that holds the model."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["*/*"]))
    except Exception as error:
        raise OSError(
            f"Could not get {name!r} from the Hugging Face hub. Check the name, your access to it "
            f"and the network, or give a local folder. ({brief(error)})"
        ) from error
