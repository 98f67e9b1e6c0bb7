"""The account of what became of a corpus's rows."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from flowlm.errors import FlowlmError

_REMEDIES = {
    "longer than the canvas": "raise data.canvas",
    "prompt too long": "raise data.max_prompt_tokens",
    "matches a": "train on other rows than the benchmark's, or set data.decontaminate=false",
    "grouped with": "set data.group_similar=false",
}


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in Counter(counts).most_common())


@dataclass
class Tally:
    """What became of one source's rows."""

    path: str
    read: int = 0
    set_aside: Counter[str] = field(default_factory=Counter)  # as the recipe asks
    dropped: Counter[str] = field(default_factory=Counter)  # as unfit

    @property
    def kept(self) -> int:
        return self.read - self.set_aside.total() - self.dropped.total()

    def check(self, max_dropped: float) -> None:
        """Raise if so little is left that the settings are probably wrong."""
        dropped, wanted = self.dropped.total(), self.read - self.set_aside.total()
        if not wanted:
            raise FlowlmError(f"{self.path}: no row passes the filters ({_listed(self.set_aside)})")
        if dropped > max_dropped * wanted or not self.kept:
            reason = self.dropped.most_common(1)[0][0]
            remedies = (remedy for start, remedy in _REMEDIES.items() if reason.startswith(start))
            raise FlowlmError(
                f"{self.path}: {dropped:,} of {wanted:,} rows would be dropped ({_listed(self.dropped)}); "
                + next(remedies, "check the source's columns and format")
                + (", or accept the loss with data.max_dropped=1" if self.kept else "")
            )


def make_report(tallies: list[Tally], rows: dict[str, int], warnings: Counter[str]) -> dict[str, Any]:
    return {
        "rows": rows,
        "sources": [{**vars(tally), "kept": tally.kept} for tally in tallies],
        "warnings": +warnings,
    }


def describe(report: dict[str, Any]) -> str:
    lines = ["prepared " + " and ".join(f"{count:,} {split} rows" for split, count in report["rows"].items())]
    for source in report["sources"]:
        dropped = sum(source["dropped"].values())
        lines.append(
            f"  {source['path']}: read {source['read']:,}, dropped {dropped:,}, kept {source['kept']:,}"
        )
        lines += [
            f"    {kind.replace('_', ' ')}: {_listed(source[kind])}"
            for kind in ("set_aside", "dropped")
            if source[kind]
        ]
    lines += [f"  warning: {count:,} {warning}" for warning, count in report["warnings"].items()]
    return "\n".join(lines)
