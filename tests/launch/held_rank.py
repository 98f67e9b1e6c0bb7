"""A container prefix that runs flowlm, and holds rank 1 in mid-training so that a test can interrupt it.

Attempt N (from 0) is held at its third step while the working folder has a file `hold-N`, until it is
asked to stop. `held-N` appears when the hold begins.
"""

import itertools
import os
import sys
import time
from pathlib import Path

from flowlm_launch.cli import main

arguments = sys.argv[sys.argv.index("flowlm_launch") + 1 :]
attempt = os.environ.get("SLURM_RESTART_COUNT", "0")

if arguments[0] == "train" and os.environ["SLURM_PROCID"] == "1":
    from flowlm.training import loop

    take_step, calls = loop.take_step, itertools.count(1)

    def held_step(*step_arguments):
        is_asked_to_stop = step_arguments[-1]
        if next(calls) == 3 and Path(f"hold-{attempt}").exists():
            Path(f"held-{attempt}").touch()
            while not is_asked_to_stop():
                time.sleep(0.05)
        return take_step(*step_arguments)

    loop.take_step = held_step

sys.exit(main(arguments))
