"""Grafana's JSON for the few kinds of panel that the dashboard uses, and their places on the grid."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

Json = dict[str, Any]

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
GRID_WIDTH = 24
# Prometheus holds series × points in memory, and a panel may read 60 series from each node.
MAX_POINTS = 120
# Three rows of this height, with their headings, fit a laptop's screen.
HEIGHT = 6
NODE_LINK = (
    "/d/${__dashboard.uid}?var-node=${__value.raw}&${datasource:queryparam}&${cluster:queryparam}"
    "&${__url_time_range}"
)


def thresholds(base: str, *steps: tuple[float, str]) -> Json:
    listed = [{"value": value, "color": color} for value, color in [(None, base), *steps]]
    return {"mode": "absolute", "steps": listed}


def override(name: str, properties: Json) -> Json:
    listed = [{"id": key, "value": value} for key, value in properties.items()]
    return {"matcher": {"id": "byName", "options": name}, "properties": listed}


def panel(kind: str, title: str, description: str, width: int, targets: Sequence[Json]) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": description,
        "gridPos": {"w": width, "h": HEIGHT},
        "datasource": DATASOURCE,
        "targets": [
            {"refId": chr(ord("A") + index), "datasource": DATASOURCE, "editorMode": "code", **target}
            for index, target in enumerate(targets)
        ],
    }


def stat(
    title: str,
    description: str,
    query: str,
    *,
    unit: str,
    colors: Json,
    empty: str,
    words: Mapping[int, tuple[str, str]] | None = None,
) -> Json:
    """One value now. `words` gives a text and a colour in place of each number."""
    target = {"expr": query, "instant": True, "range": False, "legendFormat": title}
    defaults: Json = {"unit": unit, "noValue": empty, "color": {"mode": "thresholds"}, "thresholds": colors}
    if words:
        options = {str(value): {"text": text, "color": color} for value, (text, color) in words.items()}
        defaults["mappings"] = [{"type": "value", "options": options}]
    return panel("stat", title, description, 4, [target]) | {
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "options": {
            "reduceOptions": {"calcs": ["lastNotNull"], "values": False},
            "colorMode": "background",
            "textMode": "value",
            "graphMode": "none",
            "justifyMode": "center",
            "orientation": "auto",
            "percentChangeColorMode": "standard",
            "showPercentChange": False,
            "wideLayout": False,
        },
    }


def graph(
    title: str,
    description: str,
    queries: Mapping[str, str],
    *,
    unit: str = "short",
    width: int = 8,
    stacked: bool = False,
    danger: float | None = None,
) -> Json:
    """`queries` are keyed by their legends. `danger` draws a line."""
    targets = [{"expr": query, "range": True, "legendFormat": legend} for legend, query in queries.items()]
    custom: Json = {"drawStyle": "line", "showPoints": "never", "axisSoftMin": 0}
    defaults: Json = {"unit": unit, "color": {"mode": "palette-classic"}, "custom": custom}
    if stacked:
        custom |= {"fillOpacity": 30, "stacking": {"mode": "normal", "group": "A"}}
    if danger is not None:
        custom["thresholdsStyle"] = {"mode": "dashed"}
        defaults["thresholds"] = thresholds("transparent", (danger, "red"))
    return panel("timeseries", title, description, width, targets) | {
        "maxDataPoints": MAX_POINTS,
        # A rate needs two samples, and rules are commonly evaluated once a minute.
        "interval": "2m",
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "options": {
            "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []},
            "tooltip": {"mode": "multi", "sort": "desc"},
        },
    }


def table(
    title: str,
    description: str,
    columns: Mapping[str, tuple[str, str]],
    *,
    width: int,
    empty: str,
    descending: bool = True,
) -> Json:
    """`columns` maps a heading to its unit and query. Rows are joined by labels, sorted by the first."""
    targets = [
        {"expr": query, "instant": True, "range": False, "format": "table"} for _, query in columns.values()
    ]
    result = panel("table", title, description, width, targets)
    fields = [f"Value #{target['refId']}" for target in result["targets"]]
    # Grafana numbers the value fields only where there are several.
    names = dict(zip(fields, columns, strict=True)) | {"Value": next(iter(columns))}
    overrides = [override(heading, {"unit": unit, "noValue": "-"}) for heading, (unit, _) in columns.items()]
    overrides.append(
        override("node", {"noValue": "-", "links": [{"title": "Only this node", "url": NODE_LINK}]})
    )
    return result | {
        "transformations": [
            {"id": "merge", "options": {}},
            {"id": "organize", "options": {"excludeByName": {"Time": True}, "renameByName": names}},
        ],
        "fieldConfig": {"defaults": {"unit": "none", "noValue": empty}, "overrides": overrides},
        "options": {
            "frameIndex": 0,
            "showHeader": True,
            "cellHeight": "sm",
            "sortBy": [{"displayName": next(iter(columns)), "desc": descending}],
        },
    }


def row(title: str, panels: Sequence[Json], *, collapsed: bool) -> Json:
    return {"type": "row", "title": title, "collapsed": collapsed, "panels": list(panels)}


def lay_out(rows: Sequence[Json]) -> list[Json]:
    """Gives ids and places, left to right. Only a collapsed row holds its own panels."""
    ids = itertools.count(1)

    def place(panels: Sequence[Json], y: int) -> tuple[list[Json], int]:
        placed, x, bottom = [], 0, y
        for each in panels:
            size = each["gridPos"]
            if x + size["w"] > GRID_WIDTH:
                x, y = 0, bottom
            placed.append({"id": next(ids), **each, "gridPos": {"x": x, "y": y, **size}})
            x, bottom = x + size["w"], max(bottom, y + size["h"])
        return placed, bottom

    result: list[Json] = []
    y = 0
    for each in rows:
        [heading], y = place([each | {"gridPos": {"w": GRID_WIDTH, "h": 1}}], y)
        panels, bottom = place(each["panels"], y)
        if each["collapsed"]:
            result.append(heading | {"panels": panels})
        else:
            result += [heading | {"panels": []}, *panels]
            y = bottom
    return result


def label_variable(name: str, label: str, query: str) -> Json:
    return {
        "type": "query",
        "name": name,
        "label": label,
        "datasource": DATASOURCE,
        "query": query,
        "refresh": 2,
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "current": {"text": "All", "value": "$__all"},
        # This also matches where there is no such label, and keeps 1,000 names out of every query.
        "allValue": ".*",
    }
