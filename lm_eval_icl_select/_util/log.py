"""The package's logger."""

import logging

# A child of lm-eval's logger, so that the stock command shows our lines with its own.
logger = logging.getLogger("lm_eval.icl_select")
