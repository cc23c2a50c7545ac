"""`rtbsim sweep`, `tournament` and `check`."""

import ast
from typing import Annotated

import typer

from rtbsim.cli import options
from rtbsim.cli.runner import open_runner
from rtbsim.errors import InputError

Replications = Annotated[
    int | None,
    typer.Option(min=1, help="The number of seeds to run.", show_default="10, or 1 for a log"),
]
ArenaScenario = Annotated[
    str, typer.Option("--scenario", "--market", help="The scenario whose bidders are the seats.")
]
TimeLimit = Annotated[
    float | None,
    typer.Option(
        min=0.001,
        help="Seconds that an agent's code may take in one run.",
        show_default="60 for one call, 120 for the check",
    ),
]


def run_sweep(
    context: typer.Context,
    scenario: Annotated[str, typer.Argument(help="A Python file or a bundled name.")] = "campaign",
    grid: Annotated[list[str] | None, typer.Argument(metavar="NAME=A,B,...")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", "--over", metavar="NAME=A,B,...", help="A parameter's values."),
    ] = None,
    measure: Annotated[
        str | None,
        typer.Option(
            help="The metric that ranks the settings.",
            show_default="the measured bidder's expected_profit, else revenue",
        ),
    ] = None,
    bidder: Annotated[
        str | None,
        typer.Option(
            help="Measure this bidder, not the market.",
            show_default="the only bidder that the parameters change",
        ),
    ] = None,
    replications: Replications = None,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Run a scenario on every combination of parameter values."""
    from rtbsim import report, studies
    from rtbsim.cli import console
    from rtbsim.execution.script_loader import Script

    options.register_flags(context)
    script = Script.from_name(scenario, "scenarios")
    assignments = [*(grid or ()), *(settings or ())]
    values = {
        name: _parse_values(text) for name, text in options.split_assignments(assignments).items()
    }
    if not values:
        raise InputError("sweep requires parameter values, such as --set reserve=0,0.001,0.002")
    job = ["sweep", script.sources, values, measure, bidder, replications, seed]
    with open_runner(job, workers, scheduler, out, overwrite) as runner:
        result = studies.sweep(
            script, values, replications, seed, measure=measure, bidder=bidder, runner=runner
        )
    console.show(report.page(result), out)


def _parse_values(text: str) -> list[object]:
    """Return the comma-separated values in `text`. A list in brackets is one value."""
    try:
        return ast.literal_eval(f"[{text}]")
    except ValueError, SyntaxError:
        return [options.parse_literal(part.strip()) for part in text.split(",")]


def run_tournament(
    agents: Annotated[
        list[str] | None,
        typer.Argument(
            help="Files, directories or bundled names.", show_default="the bundled agents"
        ),
    ] = None,
    bundled: Annotated[bool, typer.Option("--bundled", help="Add the bundled agents.")] = False,
    scenario: ArenaScenario = "arena",
    settings: options.Settings = None,
    format: Annotated[
        str, typer.Option(help="free-for-all, or duels, which also give the payoff matrix.")
    ] = "free-for-all",
    payoff: Annotated[
        str | None, typer.Option(help="The metric to rank by.", show_default="expected_profit")
    ] = None,
    seat: Annotated[
        list[str] | None, typer.Option(help="A bidder to use as a seat.", show_default="all")
    ] = None,
    time_limit: TimeLimit = None,
    replications: Replications = None,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Rank agents. Their files are code, and run with your permissions."""
    from rtbsim import report, studies
    from rtbsim.cli import console
    from rtbsim.execution.script_loader import Script
    from rtbsim.studies.replication.runs import resolve_market
    from rtbsim.studies.tournaments.agents import find_agents

    agents_by_name = find_agents(
        [*(agents or ()), *(find_agents().values() if bundled else ())] or None
    )
    script = Script.from_name(scenario, "scenarios")
    parameters = options.parse_assignments(settings)
    market = resolve_market(script, parameters)
    sources = {
        name: agent.sources for name, agent in agents_by_name.items() if isinstance(agent, Script)
    }
    arguments = [format, payoff, seat, time_limit, replications, seed]
    job = ["tournament", sources, script.sources, parameters, arguments]
    with open_runner(job, workers, scheduler, out, overwrite) as runner:
        console.print_line(f"Checking {len(agents_by_name)} agents", stderr=True)
        result = studies.tournament(
            agents_by_name,
            market,
            replications,
            seed,
            format=format,
            payoff=payoff,
            seats=seat,
            time_limit=time_limit,
            runner=runner,
            announce=lambda text: console.print_line(text, stderr=True),
        )
    console.show(report.page(result), out)


def check_agents(
    agents: Annotated[list[str], typer.Argument(help="Files, directories or bundled names.")],
    scenario: ArenaScenario = "arena",
    settings: options.Settings = None,
    time_limit: TimeLimit = None,
) -> None:
    """Validate agents. The exit status is 1 if any fails."""
    from rtbsim.cli import console
    from rtbsim.studies.replication.runs import resolve_market
    from rtbsim.studies.tournaments.agent_checker import validate_agent
    from rtbsim.studies.tournaments.agents import find_agents

    market = resolve_market(scenario, options.parse_assignments(settings))
    has_failure = False
    for name, agent in find_agents(agents).items():
        problem = validate_agent(agent, market, time_limit).problem
        console.print_line(f"{name}: {problem or 'passes'}")
        has_failure |= problem is not None
    raise typer.Exit(int(has_failure))
