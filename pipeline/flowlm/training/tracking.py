"""A mirror of metrics.jsonl in wandb. It has its own thread, so it can neither stop nor slow training."""

import queue
import threading
import uuid
from pathlib import Path
from typing import Any, Literal

from flowlm.config import Section
from flowlm.errors import first_line
from flowlm.progress import say
from flowlm.storage import write_text

_FLUSH_SECONDS = 15


class WandbConfig(Section):
    project: str | None = None  # None: no wandb
    entity: str | None = None
    name: str | None = None
    mode: Literal["online", "offline"] | None = None  # None: wandb's own setting, such as WANDB_MODE


class WandbMirror:
    def __init__(self, config: WandbConfig, output: Path, recipe: dict[str, Any]) -> None:
        self._records: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._mirror, args=(config, output, recipe), daemon=True)
        self._thread.start()

    def _mirror(self, config: WandbConfig, output: Path, recipe: dict[str, Any]) -> None:
        try:
            import wandb

            id_file = output / "wandb-id"
            if not id_file.exists():
                write_text(id_file, uuid.uuid4().hex[:16])
            run = wandb.init(
                project=config.project,
                entity=config.entity,
                name=config.name or output.name,
                mode=config.mode,
                id=id_file.read_text(),
                resume="allow",
                dir=output,
                config=recipe,
                settings=wandb.Settings(console="off", quiet=True),
            )
            # wandb's own step cannot go back, as ours does after a crash.
            run.define_metric("*", step_metric="step")
            for record in iter(self._records.get, None):
                run.log(record)
            run.finish()
        except Exception as error:
            say(f"wandb failed, and training goes on without it: {first_line(error)}")

    def write(self, record: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._records.put(record)

    def close(self) -> None:
        self._records.put(None)
        self._thread.join(_FLUSH_SECONDS)
