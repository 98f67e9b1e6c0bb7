"""What `flowlm bench` can be asked for. The command line reads this without importing torch."""

from typing import NamedTuple

SIZES = ("tiny", "b", "m", "l")
PARTS = ("check", "training", "plain", "caching", "sampling")


class BenchOptions(NamedTuple):
    size: str | None = None
    overrides: tuple[str, ...] = ()
    seeds: int | None = None

    def arguments(self) -> list[str]:
        chosen = {"size": self.size, "seeds": self.seeds}
        return [
            *self.overrides,
            *(f"--{name}={value}" for name, value in chosen.items() if value is not None),
        ]
