"""Exported models: config.json, model.safetensors, a tokenizer and a model card."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from flowlm.config import build
from flowlm.devices import PrecisionChoice, local_device, resolve_precision
from flowlm.errors import FlowlmError, first_line
from flowlm.methods.elf_generator import ElfSpec
from flowlm.methods.generator import Generator, ModelSpec
from flowlm.methods.langflow_generator import LangFlowSpec
from flowlm.model_card import model_card
from flowlm.pretrained import Pretrained
from flowlm.storage import atomic_folder, read_manifest, share_like_its_folder, write_manifest

FORMAT, VERSION = "flowlm-model", 1
WEIGHTS_FILE = "model.safetensors"
TRAINING_ONLY_FILE = "training-only.safetensors"
_NETWORK = "network."
_SPECS: dict[str, type[ModelSpec]] = {"elf": ElfSpec, "langflow": LangFlowSpec}


def write_assets(
    folder: Path, spec: ModelSpec, tokenizer_folder: Path, bundled: Mapping[str, Pretrained]
) -> None:
    """All of a model but its weights. The `bundled` models are copied in, so that the folder can travel."""
    with atomic_folder(folder) as draft:
        shutil.copytree(tokenizer_folder, draft, dirs_exist_ok=True)
        for name, model in bundled.items():
            (draft / name).mkdir()
            for file in model.files(weights=True):
                shutil.copyfile(file, draft / name / file.name)
        write_spec(draft, spec, {})


def write_spec(folder: Path, spec: ModelSpec, source: Mapping[str, Any]) -> None:
    write_manifest(folder / "config.json", FORMAT, VERSION, {"source": source, **spec.model_dump()})


def read_spec(folder: Path) -> tuple[ModelSpec, dict[str, Any]]:
    """The model's description, and where its weights came from."""
    config = read_manifest(folder / "config.json", FORMAT, VERSION)
    spec = {key: value for key, value in config.items() if key not in ("format", "version", "source")}
    if (schema := _SPECS.get(str(config.get("method")))) is None:
        raise FlowlmError(
            f"{folder} holds a model of the unknown method '{config.get('method')}'; upgrade flowlm"
        )
    return build(schema, spec), config["source"]


def network_weights(method_weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without the parts that only training uses."""
    return {name.removeprefix(_NETWORK): t for name, t in method_weights.items() if name.startswith(_NETWORK)}


def export(
    folder: Path,
    assets: Path,
    method_weights: Mapping[str, Tensor],
    source: Mapping[str, Any],
    *,
    for_training: bool = False,
) -> None:
    """`for_training` keeps the training-only tensors too, in a file of their own."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        try:
            read_spec(folder)
        except FlowlmError:
            raise FlowlmError(f"{folder} exists and is not a flowlm model; choose another folder") from None
    spec, _ = read_spec(assets)
    weights = network_weights(method_weights)
    with atomic_folder(folder) as draft:
        shutil.copytree(assets, draft, dirs_exist_ok=True)
        write_spec(draft, spec, source)
        save_file(weights, draft / WEIGHTS_FILE, {"format": "pt"})
        extra = {name: tensor for name, tensor in method_weights.items() if not name.startswith(_NETWORK)}
        if for_training and extra:
            save_file(extra, draft / TRAINING_ONLY_FILE)
        for file in draft.glob("*.safetensors"):
            share_like_its_folder(file)
        card = model_card(spec, source, sum(tensor.numel() for tensor in weights.values()))
        (draft / "README.md").write_text(card, encoding="utf-8")


def find_model(name: str | Path, revision: str | None = None) -> Path:
    """The folder of a model given as a path or a Hub id."""
    path = Path(name).expanduser()
    if path.is_dir():
        is_run = (path / "model" / "config.json").exists() and not (path / "config.json").exists()
        return path / "model" if is_run else path
    from huggingface_hub import snapshot_download

    hub_model = Pretrained.find(str(name), revision)
    read_spec(hub_model.folder(weights=False))  # refuse another kind of model before its weights download
    patterns = ["*.json", "*.txt", "*.model", "*.safetensors"]
    return Path(snapshot_download(hub_model.name, revision=hub_model.commit, allow_patterns=patterns))


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise FlowlmError(f"cannot read {path}: {first_line(error)}") from error


def read_method_weights(folder: Path) -> dict[str, Tensor]:
    """The inverse of `export`, as far as the folder allows."""
    weights = {_NETWORK + name: tensor for name, tensor in _read_tensors(folder / WEIGHTS_FILE).items()}
    return weights | (_read_tensors(extra) if (extra := folder / TRAINING_ONLY_FILE).exists() else {})


def open_generator(
    folder: Path,
    weights: Mapping[str, Tensor] | None = None,
    *,
    device: str | torch.device | None = None,
    precision: PrecisionChoice = "auto",
    compile: bool = False,
) -> Generator:
    """The model in `folder`, with its own weights or with `weights` of its network."""
    spec, _ = read_spec(folder)
    place = local_device() if device is None else torch.device(device)
    weights = _read_tensors(folder / WEIGHTS_FILE) if weights is None else weights
    return spec.open(folder, weights, place, resolve_precision(precision, place), compile)
