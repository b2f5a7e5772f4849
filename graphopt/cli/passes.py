"""`graphopt passes`."""

import json as json_format
from typing import TYPE_CHECKING, Any

from graphopt.cli import flags
from graphopt.cli.output import complain, console, progress

if TYPE_CHECKING:
    from graphopt.plugins.registry import Registry


@flags.taking("plugins")
def passes(*, json: flags.Json = False, **options: Any) -> None:
    """List every pass, its origin, and the targets that run it."""
    from graphopt.plugins.registry import load_registry

    with progress(quiet=True):
        registry = load_registry(**options)
    listing = _listing(registry)
    if json:
        print(json_format.dumps(listing, indent=1, default=str))
    else:
        _show(listing)
    for problem in registry.problems:
        complain(f"warning: {problem}")


def _listing(registry: "Registry") -> dict[str, list[dict[str, Any]]]:
    from graphopt.plugins.settings import options_of

    targets = registry.targets.values()
    return {
        "passes": [
            {
                "name": found.name,
                "description": found.description,
                "origin": registry.origin(found.name),
                "phase": found.phase.name.lower(),
                "targets": [target.name for target in targets if found.name in target.passes],
                "options": options_of(found),
            }
            for found in sorted(registry.passes.values(), key=lambda found: found.phase)
        ],
        "targets": [{"name": target.name, "description": target.description} for target in targets],
        "runtimes": [
            {"name": each.name, "description": each.description}
            for each in registry.runtimes.values()
        ],
    }


def _show(listing: dict[str, list[dict[str, Any]]]) -> None:
    from graphopt.report.terminal import show_table

    rows = []
    for found in listing["passes"]:
        options = "".join(f"; option {name}={v!r}" for name, v in found["options"].items())
        everywhere = len(found["targets"]) == len(listing["targets"])
        targets = "all" if everywhere else ", ".join(found["targets"]) or "(--enable)"
        rows.append([found["name"], found["origin"], targets, found["description"] + options])
    screen = console()
    show_table(screen, ["Pass", "Origin", "Targets", "What it does"], rows)
    show_table(screen, ["Target", "Aim"], [list(row.values()) for row in listing["targets"]])
    show_table(screen, ["Runtime", "What it is"], [list(it.values()) for it in listing["runtimes"]])
