"""Short names for the settings behind a score."""

from collections.abc import Mapping
from typing import Any

_NAMED = ("early_stop", "renoise", "grid")


def sampler_name(sampler: Mapping[str, Any]) -> str:
    """Such as `early-stop, re-noising, power grid`. Empty for a sampler that has none of these keys."""
    parts = [
        {True: "early-stop", False: "full-span", None: ""}[sampler.get("early_stop")],
        "re-noising" if sampler.get("renoise") else "",
        "" if sampler.get("grid", "logit_normal") == "logit_normal" else f"{sampler['grid']} grid",
    ]
    return ", ".join(filter(None, parts))


def sweep_settings(scores: Mapping[str, Any]) -> dict[str, Any]:
    """All that a sweep can change."""
    return {**scores["settings"].get("sampler", {}), "ema": scores["settings"].get("ema")}


def variant_name(scores: Mapping[str, Any], headline: Mapping[str, Any]) -> str:
    """The sampler's name, and whatever else but NFE differs from the evaluation's own settings."""
    settings, own = sweep_settings(scores), sweep_settings(headline)
    changed = [f"{k}={v}" for k, v in settings.items() if v != own.get(k) and k not in (*_NAMED, "nfe")]
    return ", ".join(filter(None, [sampler_name(settings), *changed]))
