"""`python -m lm_eval_icl_select`, which is how `torchrun` and `accelerate launch` start it."""

import sys

from lm_eval_icl_select.cli import main

sys.exit(main())
