"""A user's data file as an lm-eval data set. The YAML that `init` writes calls `load`."""

from lm_eval_icl_select.own_data.choices import with_prefix_free_choices
from lm_eval_icl_select.own_data.dataset import load

__all__ = ["load", "with_prefix_free_choices"]
