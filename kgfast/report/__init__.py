"""The HTML report on a run. It takes plain records, and knows nothing of the model that they describe."""

from kgfast.report.breakdown import Breakdown, ValidationSample, count_degrees
from kgfast.report.page import CalibrationBin, GraphSummary, RunSummary, prepare_report_file, write_report

__all__ = [
    "Breakdown",
    "CalibrationBin",
    "GraphSummary",
    "RunSummary",
    "ValidationSample",
    "count_degrees",
    "prepare_report_file",
    "write_report",
]
