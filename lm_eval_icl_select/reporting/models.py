"""The report's panels that compare several models at one setting."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from lm_eval_icl_select.analysis.leaderboard_layout import Rows
from lm_eval_icl_select.analysis.overview_tables import across_models, models_table
from lm_eval_icl_select.reporting.charts import interval_chart
from lm_eval_icl_select.reporting.headline import axis_name, chart_point
from lm_eval_icl_select.reporting.panels import Panel
from lm_eval_icl_select.storage.store import file_name


def models_panels(tables: Sequence[Rows]) -> list[Panel]:
    """Return a table and a chart of model by selector, for each setting that models share."""
    panels = []
    for models in across_models(tables):
        first, table = models[0][0], models_table(models)
        points = [chart_point(row, row.name, row.model) for row in chain(*models)]
        name = f"{first.template.removesuffix('+')}-k{first.num_fewshot}"
        chart = interval_chart(
            file_name(name), points, axis_name(first), "Model", series_height=0.07
        )
        panels.append(Panel(table.title, chart=chart, tables=[table], is_wide=True))
    return panels
