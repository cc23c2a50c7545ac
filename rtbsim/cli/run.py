"""`rtbsim run`."""

from typing import TYPE_CHECKING, Annotated

import typer

from rtbsim.cli import options
from rtbsim.cli.runner import open_runner
from rtbsim.errors import InputError

if TYPE_CHECKING:
    from rtbsim._core.output_directory import OutputDirectory
    from rtbsim.results.result import Result


def run_market(
    context: typer.Context,
    scenario: Annotated[str, typer.Argument(help="A Python file or a bundled name.")] = "campaign",
    seed: options.Seed = 0,
    settings: options.Settings = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    record: Annotated[bool, typer.Option("--record", help="Also save every slot sold.")] = False,
    watch: Annotated[
        list[str] | None, typer.Option(metavar="BIDDER", help="Also save this bidder's log.")
    ] = None,
    replications: Annotated[
        int, typer.Option(min=1, help="Run on this many seeds, and report intervals.")
    ] = 1,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Run a scenario's market. The default is a week of four learning bidders."""
    from rtbsim import report
    from rtbsim.cli import console
    from rtbsim.execution.script_loader import Script
    from rtbsim.results.writer import write_result
    from rtbsim.studies import replicate
    from rtbsim.studies.replication.runs import resolve_market

    options.register_flags(context)
    if replications > 1 and (record or watch):
        raise InputError(
            f"--record and --watch apply to a single run, not to --replications {replications}"
        )
    if replications == 1 and scheduler:
        raise InputError(f"--scheduler {scheduler} requires --replications: a single run is local")
    if replications == 1 and workers not in (None, 1):
        raise InputError(
            f"--workers {workers} requires --replications: a single run uses one process"
        )
    if watch and not out:
        raise InputError("--watch requires --out, a directory for the bid log")
    if record and not out:
        raise InputError("--record requires --out, a directory for the recorded auctions")
    script = Script.from_name(scenario, "scenarios")
    parameters = options.parse_assignments(settings)
    market = resolve_market(script, parameters)
    job = ["run", script.sources, parameters, seed, record, watch, replications]
    if replications > 1:
        with open_runner(job, workers, scheduler, out, overwrite) as runner:
            study = replicate(market, replications, seed, runner=runner)
        console.show(report.page(study), out)
        return
    directory = console.reserve_output_directory(out, job, overwrite)
    with console.track_progress("Simulating") as progress:
        result = market.run(seed, record, watch=watch or (), progress=progress)
    if directory:
        write_result(result, directory, overwrite=True)
        _write_bid_logs(result, directory)
    console.show(report.page(result), out)


def _write_bid_logs(result: Result, directory: OutputDirectory) -> None:
    from rtbsim._core.output_directory import compute_digests, get_bid_log_name
    from rtbsim.logs import write_log

    with directory.stage_files() as staging_path:
        for bidder_name in result.traces:
            if len(log := result.bid_log(bidder_name)):
                write_log(log, staging_path / get_bid_log_name(bidder_name))
        digests = compute_digests(staging_path)
        directory.commit_files("bid_logs", staging_path, digests, overwrite=True)
