"""Where a pretrained model's files are, and which exact version they hold."""

import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils import tqdm

from flowlm.digests import fingerprint, input_checksum
from flowlm.errors import FlowlmError, first_line

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

# Never a pickle: weights are read from safetensors only.
_TOKENIZER_FILES = ["*.json", "*.txt", "*.model"]
_WEIGHT_FILES = ["*.safetensors"]
_NOT_THE_MODEL = ["*/*"]


class _SilentBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})


@functools.cache
def _download(name: str, commit: str, weights: bool) -> Path:
    try:
        folder = snapshot_download(
            name,
            revision=commit,
            allow_patterns=_TOKENIZER_FILES + (_WEIGHT_FILES if weights else []),
            ignore_patterns=_NOT_THE_MODEL,
            tqdm_class=None if weights and sys.stderr.isatty() else _SilentBar,
        )
    except Exception as error:
        raise FlowlmError(f"cannot download '{name}': {first_line(error)}") from error
    return Path(folder)


@dataclass(frozen=True)
class Pretrained:
    """A local folder, or a Hub repository at one commit."""

    name: str
    commit: str | None = None

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Pretrained":
        """Resolve a folder or Hub id, fetching at most its config.json."""
        if Path(name).expanduser().is_dir():
            return cls(str(Path(name).expanduser().resolve()))
        try:
            return cls(name, Path(hf_hub_download(name, "config.json", revision=revision)).parent.name)
        except Exception as error:
            reason = first_line(error)
            raise FlowlmError(f"'{name}' is neither a folder nor a model on the Hub: {reason}") from error

    def folder(self, *, weights: bool) -> Path:
        if self.commit is None:
            return Path(self.name)
        return _download(self.name, self.commit, weights)

    def files(self, *, weights: bool) -> list[Path]:
        folder = self.folder(weights=weights)
        patterns = _TOKENIZER_FILES + (_WEIGHT_FILES if weights else [])
        return sorted(file for pattern in patterns for file in folder.glob(pattern))

    def identity(self, cache_dir: Path, *, weights: bool) -> str:
        """Changes whenever the files do, and not when a folder merely moves."""
        if self.commit is not None:
            return f"{self.name}@{self.commit}"
        return fingerprint({f.name: input_checksum(f, cache_dir) for f in self.files(weights=weights)})

    def config(self) -> "PretrainedConfig":
        from transformers import AutoConfig

        try:
            return AutoConfig.from_pretrained(self.folder(weights=False), trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise FlowlmError(f"'{self.name}' has no usable config.json: {first_line(error)}") from error

    def has_tokenizer(self) -> bool:
        return any(f.name.startswith(("tokenizer", "vocab", "spiece")) for f in self.files(weights=False))

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        from transformers import AutoTokenizer

        if not self.has_tokenizer():
            raise FlowlmError(f"'{self.name}' has no tokenizer files; set data.tokenizer")
        return AutoTokenizer.from_pretrained(self.folder(weights=False), trust_remote_code=False)
