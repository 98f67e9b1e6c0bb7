"""The `synthetic:` models as folders in the cache, like any other pretrained model."""

from pathlib import Path

from filelock import FileLock

from flowlm.models.tiny import PREFIX, is_tiny, tiny_model, tiny_tokenizer
from flowlm.pretrained import Pretrained
from flowlm.storage import atomic_folder


def find_frozen(name: str, revision: str | None, cache_dir: Path) -> Pretrained:
    """As `Pretrained.find`, but a `synthetic:` model is made in the cache."""
    if not is_tiny(name):
        return Pretrained.find(name, revision)
    folder = cache_dir / "models" / name.removeprefix(PREFIX)
    if not folder.exists():
        with FileLock(cache_dir / "models" / ".lock"):
            if not folder.exists():
                with atomic_folder(folder) as draft:
                    _write_model(draft, name)
    return Pretrained.find(str(folder))


def _write_model(folder: Path, name: str) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    tiny_tokenizer().save_pretrained(folder)
    tiny_model(name).save_pretrained(folder)
