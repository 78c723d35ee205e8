"""One self-contained HTML page about an output, or about several side by side.

    python scripts/report_tokens.py input=DIR
    python scripts/report_tokens.py input=outputs/filter_example output_file=sweep.html

A folder of jobs, such as a sweep leaves, stands for all of them, finished or not. It needs the `report` extra.
"""

import sys
from dataclasses import dataclass

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.ToolSettings):
    output_file: str = "report.html"  # The page to write. It may replace only an earlier report.
    samples: int = lm.at_least(1, 300)  # How many documents of each output are decoded, to measure bytes a token.
    count: int = lm.at_least(0, 3)  # How many of those are shown, and how many that a job dropped for each reason.
    random_seed: int = 0  # Seeds the choice of documents.


def report(settings: Settings) -> None:
    path = lm.report.destination(settings.output_file)
    outputs = lm.report.outputs_of(settings)
    measured = [lm.report.measure(each, settings.samples, settings.count, settings.random_seed) for each in outputs]
    page = lm.report.page(measured, lm.report.drops_of(outputs, settings.count), lm.report.jobs_of(settings))
    path.write_text(page, "utf-8", "backslashreplace")
    print(f"Wrote {path}.", file=sys.stderr)


def main() -> None:
    lm.tool(Settings, report)


if __name__ == "__main__":
    main()
