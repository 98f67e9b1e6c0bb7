"""`python -m flowlm_launch`: the entry point for deepspeed, torchrun, accelerate and srun."""

import sys

from flowlm_launch.cli import main

if __name__ == "__main__":
    sys.exit(main())
