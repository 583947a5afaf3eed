"""Every sentence, caption and mark that makes a claim about how a result was obtained or what it shows.

Each is derived from a record or from a leaderboard's rows, and every output imports it from this package: the terminal,
Markdown, LaTeX, the pages and their script, reports, `predict`, `Result` and listeners.
"""

from typing import Any, cast

from uqbench.results.board_types import Board
from uqbench.results.record import parse_record
from uqbench.results.statements.adaptation import describe_adaptation, describe_guarantee_sizes, describe_learning_curve
from uqbench.results.statements.cases import (
    describe_board_intervals,
    describe_case_counts,
    describe_curve_bands,
    describe_group_scores,
    describe_outdated_protocol,
    describe_probability_floor,
    describe_run_case_counts,
    describe_run_intervals,
    describe_threshold_cases,
    get_group_unit,
)
from uqbench.results.statements.comparisons import (
    TIE_MARK,
    describe_best_entry,
    describe_chart_points,
    describe_pairwise_tests,
    describe_recommendation,
    describe_recommendation_caveats,
    describe_seed_caveats,
    describe_seeds_needed,
    describe_single_seed_caveat,
    describe_tie_marks,
    describe_ties,
    format_tie_mark,
    is_tied,
    recommend_more_seeds,
)
from uqbench.results.statements.costs import (
    compute_total_seconds,
    describe_model_size_and_time,
    describe_run_cost,
    describe_time_column,
    format_total_time,
)
from uqbench.results.statements.failures import (
    NO_FAILURE_MESSAGE,
    SUBGROUP_METRICS,
    describe_benchmark_checks,
    describe_failure_checks,
    describe_ood_confidence,
    describe_subgroup_gaps,
    list_class_checks,
    list_finding_checks,
)
from uqbench.results.statements.guarantee_outcomes import (
    build_guarantee_table,
    build_prediction_statements,
    describe_board_violations,
    describe_entry_guarantee,
    describe_finding_guarantee,
    describe_guarantee_terms,
    describe_run_guarantee,
    describe_run_violations,
    describe_verdicts,
    get_guarantee_unit,
    summarise_board_violations,
)
from uqbench.results.statements.legends import (
    describe_board,
    describe_mean_ranks,
    describe_metric_directions,
    format_better_direction,
)
from uqbench.results.statements.operating_points import describe_operating_point
from uqbench.results.statements.site_checks import POOR_ECE, UNUSABLE, USABLE
from uqbench.results.statements.site_drift import (
    describe_drift_changes,
    describe_drift_limits,
    describe_drift_verdict,
    tabulate_drift,
)
from uqbench.results.statements.sites import (
    RUN_PLACEHOLDER,
    SiteAnswer,
    answer_run_sites,
    answer_sites,
    decide_site_verdicts,
    describe_board_sites,
    describe_recommended_use,
    describe_set_labels,
    describe_set_parts,
    describe_set_table,
    describe_usable_entries,
    format_published_path,
)

__all__ = [
    "NO_FAILURE_MESSAGE",
    "POOR_ECE",
    "RUN_PLACEHOLDER",
    "SUBGROUP_METRICS",
    "TIE_MARK",
    "UNUSABLE",
    "USABLE",
    "SiteAnswer",
    "answer_run_sites",
    "answer_sites",
    "build_guarantee_table",
    "build_prediction_statements",
    "compute_total_seconds",
    "decide_site_verdicts",
    "describe_adaptation",
    "describe_benchmark_checks",
    "describe_best_entry",
    "describe_board",
    "describe_board_intervals",
    "describe_board_sites",
    "describe_board_violations",
    "describe_case_counts",
    "describe_chart_points",
    "describe_curve_bands",
    "describe_drift_changes",
    "describe_drift_limits",
    "describe_drift_verdict",
    "describe_entry_guarantee",
    "describe_failure_checks",
    "describe_finding_guarantee",
    "describe_group_scores",
    "describe_guarantee_sizes",
    "describe_guarantee_terms",
    "describe_learning_curve",
    "describe_mean_ranks",
    "describe_metric_directions",
    "describe_model_size_and_time",
    "describe_ood_confidence",
    "describe_operating_point",
    "describe_outdated_protocol",
    "describe_pairwise_tests",
    "describe_probability_floor",
    "describe_recommendation",
    "describe_recommendation_caveats",
    "describe_recommended_use",
    "describe_run_case_counts",
    "describe_run_cost",
    "describe_run_guarantee",
    "describe_run_intervals",
    "describe_run_violations",
    "describe_seed_caveats",
    "describe_seeds_needed",
    "describe_set_labels",
    "describe_set_parts",
    "describe_set_table",
    "describe_single_seed_caveat",
    "describe_subgroup_gaps",
    "describe_threshold_cases",
    "describe_tie_marks",
    "describe_ties",
    "describe_time_column",
    "describe_usable_entries",
    "describe_verdicts",
    "format_better_direction",
    "format_published_path",
    "format_tie_mark",
    "format_total_time",
    "get_group_unit",
    "get_guarantee_unit",
    "is_tied",
    "list_class_checks",
    "list_finding_checks",
    "list_statements",
    "recommend_more_seeds",
    "summarise_board_violations",
    "tabulate_drift",
]


def list_statements(result: Any) -> list[str]:
    """Return the sentences that should be shown with the metrics of a record or of a leaderboard.

    They name any broken guarantee first, and then whether the model can be used at each external site, the cases, the
    intervals, the ties and the time. They contain aggregates only.

    result: a `Result` or its record, or one of the leaderboards that `leaderboard` returns.
    """
    result = getattr(result, "record", result)
    if "rows" in result:
        board = cast(Board, result)
        return [
            *describe_board_violations(board),
            *describe_board_sites(board),
            *describe_board(board),
            *describe_time_column(board),
        ]
    record = parse_record(result)
    return [
        *describe_run_violations(record),
        *(line for answer in answer_run_sites(record) for line in answer.format_lines()),
        *describe_adaptation(record),
        describe_run_case_counts(record),
        describe_run_intervals(record),
        *describe_operating_point(record),
        *describe_run_guarantee(record),
        *describe_run_cost(record),
        *describe_outdated_protocol(record.protocol),
    ]
