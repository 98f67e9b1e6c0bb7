"""How a benchmark takes its options and gives its figures."""

import argparse
import json
import os
from pathlib import Path
from typing import Any


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    return parser


def publish(figures: dict[str, Any], path: Path | None) -> None:
    text = json.dumps({**figures, "load_average": os.getloadavg()[0]}, indent=1)
    print(text)
    if path:
        path.write_text(text + "\n")
