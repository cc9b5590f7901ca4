"""Reads what users get: the dashboard's JSON and the list of metrics."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "dashboards"
RULES = FOLDER / "rules.yaml"
DASHBOARD: dict[str, Any] = json.loads((FOLDER / "hangup.json").read_text())
ROWS = [panel for panel in DASHBOARD["panels"] if panel["type"] == "row"]
FIRST_SCREEN = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
PANELS = FIRST_SCREEN + [panel for row in ROWS for panel in row["panels"]]
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
DEFAULTS = {
    "cluster": VARIABLES["cluster"]["allValue"],
    "node": VARIABLES["node"]["allValue"],
    "__range": "6h",
    "__rate_interval": "4m",
}


def fill(query: str, **variables: str) -> str:
    """Puts in the variables' values, as Grafana does."""
    values = DEFAULTS | variables
    return re.sub(r"\$\{(\w+)\}|\$(\w+)", lambda match: values[match[1] or match[2]], query)


def query_of(title: str, index: int = 0, **variables: str) -> str:
    [panel] = [panel for panel in PANELS if panel["title"] == title]
    return fill(panel["targets"][index]["expr"], **variables)


def verdict_for(word: str) -> int:
    [mapping] = FIRST_SCREEN[0]["fieldConfig"]["defaults"]["mappings"]
    return next(int(value) for value, shown in mapping["options"].items() if shown["text"] == word)


@dataclass
class Documented:
    type: str
    # An empty set stands for a label whose values come from the node.
    labels: dict[str, set[str]]


def documented_metrics() -> dict[str, Documented]:
    """From docs/metrics.md, where a label's values follow it in its row."""
    lines = (ROOT / "docs/metrics.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| `")]

    def words(text: str) -> list[str]:
        return re.findall(r"`([^`]+)`", text)

    metrics = {}
    for name, kind, labels, _ in (row for row in rows if row[0].startswith("`hangup_")):
        listed = [words(label) for label in labels.split(";") if label]
        values = {label: set(own) for label, *own in listed}
        metrics[words(name)[0]] = Documented(kind, values)
    return metrics
