"""The return value of `kinrec.compare`, and its output formats."""

import json
import os

from kinrec.data.output import write_table
from kinrec.evaluation.results import ComparisonResults
from kinrec.utils.errors import KinrecError
from kinrec.utils.files import write_text
from kinrec.utils.keywords import reject_unknown_keywords
from kinrec.utils.paths import expand_path


@reject_unknown_keywords
class Comparison(ComparisonResults):
    """The verdict, metrics, ablations and run records that `kinrec.compare` returns."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all results to .json or .html, the formatted tables to .tex, or `metrics` to .csv."""
        output_path = expand_path(path)
        match output_path.suffix.lower():
            case ".json":
                records = {"verdict": self.verdict, "config": self.config, "notes": self.notes, "runs": self.runs}
                frames = {name: getattr(self, name).to_dicts() for name in ("lifts", "metrics", "sources", "examples")}
                write_text(output_path, json.dumps(records | frames))
            case ".csv":
                write_table([self.metrics], output_path)
            case ".tex":
                tables = (table.to_latex(self.protocol_description) for table in self.build_tables())
                write_text(output_path, "\n".join(tables))
            case ".html":
                from kinrec.evaluation.report import render_report

                write_text(output_path, render_report(self))
            case _:
                raise KinrecError(f"path must end in .json, .csv, .tex or .html, got {output_path}.")

    def __repr__(self) -> str:
        tables = (self.build_leaderboard_table(domain).to_markdown() for domain in self.domains)
        return "\n\n".join([self.verdict, self.protocol_description, *tables])
