"""Make the tables, the figures and report.html of one or more run folders."""

from collections.abc import Sequence

from fedrbn_ray._cli.analysis import folder_parser, gather_folders
from fedrbn_ray._cli.exit_status import run_and_exit

__all__: list[str] = []


def _run(argv: Sequence[str] | None = None) -> bool:
    results = gather_folders(folder_parser(__doc__, "fedrbn report").parse_args(argv))

    from fedrbn_ray._reports.report import write_report
    from fedrbn_ray._reports.run_folder import REPORT, REPORT_FILES
    from fedrbn_ray._reports.tables import print_tables
    from fedrbn_ray._terminal import make_console

    console, folder = make_console(), results.runs[0].folder
    print_tables(console, results, ["summary", "benchmark", "ablation", "evaluations"])
    write_report(results)
    console.print(f"\nReport: {folder / REPORT} (tables and figures: {folder / REPORT_FILES})")
    return True


if __name__ == "__main__":
    run_and_exit(_run)
