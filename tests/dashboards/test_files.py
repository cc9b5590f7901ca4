"""The dashboard's form, and whether the files and the docs agree."""

import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import yaml

import build
from shipped import DASHBOARD, FIRST_SCREEN, FOLDER, PANELS, ROOT, ROWS, RULES, documented_metrics, fill

TARGETS = [target for panel in PANELS for target in panel["targets"]]
ALL_RULES = [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]
# Each must be refused, or the check against the schema shows nothing.
MISTAKES = {
    "key": ('"graphTooltip"', '"graphToolTip"'),
    "panel_type": ('"type": "stat"', '"type": "singlestat"'),
    "option": ('"placement": "bottom"', '"placement": "below"'),
    "field_option": ('"drawStyle"', '"drawstyle"'),
    "target": ('"expr"', '"query"'),
}


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_json_is_what_its_source_builds():
    current = (FOLDER / "hangup.json").read_text() == build.render()
    assert current, "run dashboards/source/build.py"


def test_grafanas_schema_accepts_the_dashboard_and_refuses_mistakes(tmp_path):
    text = json.dumps(DASHBOARD, indent=1)
    variants = {"shipped": text} | {name: text.replace(*change, 1) for name, change in MISTAKES.items()}
    for name, variant in variants.items():
        source = f'import type {{ Dashboard }} from "./schema";\nexport const it: Dashboard = {variant};\n'
        (tmp_path / f"{name}.ts").write_text(source)
    shutil.copy(Path(__file__).with_name("schema.ts"), tmp_path)
    (tmp_path / "node_modules").symlink_to(os.environ["NODE_MODULES"])
    options = {"strict": True, "noEmit": True, "skipLibCheck": True, "module": "preserve", "types": []}
    (tmp_path / "tsconfig.json").write_text(json.dumps({"compilerOptions": options}))

    done = subprocess.run(["node_modules/.bin/tsc"], cwd=tmp_path, capture_output=True, text=True)
    refused = set(re.findall(r"^(\w+)\.ts\(", done.stdout, re.MULTILINE))
    assert refused == set(MISTAKES), done.stdout + done.stderr


def test_the_dashboard_takes_under_a_third_of_what_kubectl_apply_can_hold():
    text = (FOLDER / "hangup.json").read_text()
    # Go writes each of these characters as six.
    escaped = len(json.dumps(text)) + 5 * sum(map(text.count, "<>&"))
    assert escaped < (256 << 10) / 3


def test_the_first_screen_has_three_rows_and_ten_panels():
    assert len([row for row in ROWS if not row["collapsed"]]) == 3
    assert len(FIRST_SCREEN) <= 10


def test_no_query_is_too_long_to_read():
    assert max(len(target["expr"]) for target in TARGETS) <= 250
    assert max(len(rule["expr"]) for rule in ALL_RULES) <= 550


def test_ids_and_titles_are_unique():
    for key in ("id", "title"):
        values = [panel[key] for panel in PANELS]
        assert len(set(values)) == len(values)
    assert len({panel["id"] for panel in ROWS + PANELS}) == len(ROWS + PANELS)


def test_panels_fill_the_grid_and_none_overlaps():
    for panels in [DASHBOARD["panels"], *([row, *row["panels"]] for row in ROWS)]:
        places = [panel["gridPos"] for panel in panels]
        cells = [
            cell
            for at in places
            for cell in itertools.product(
                range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])
            )
        ]
        heights = range(places[0]["y"], max(y for _, y in cells) + 1)
        assert sorted(cells) == list(itertools.product(range(24), heights))


def test_every_panel_is_explained_and_uses_the_chosen_data_source():
    for panel in PANELS:
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"], panel["title"]
        assert {each["datasource"]["uid"] for each in [panel, *panel["targets"]]} == {"${datasource}"}


def test_every_query_follows_the_variables():
    for target in TARGETS:
        assert '{cluster=~"$cluster", node=~"$node"' in target["expr"]


def test_queries_name_only_series_that_a_rule_records():
    named = {name for each in TARGETS + ALL_RULES for name in re.findall(r"hangup:[\w:]+", each["expr"])}
    assert named == {rule["record"] for rule in ALL_RULES if "record" in rule}


def test_promtool_accepts_the_rules_and_every_query(tmp_path):
    rules = [{"record": f"query_{n}", "expr": fill(target["expr"])} for n, target in enumerate(TARGETS)]
    (tmp_path / "queries.yaml").write_text(json.dumps({"groups": [{"name": "queries", "rules": rules}]}))
    promtool("check", "rules", "--lint-fatal", RULES, tmp_path / "queries.yaml")


def test_queries_name_only_documented_metrics_and_label_values():
    documented = documented_metrics()
    for query in [each["expr"] for each in TARGETS + ALL_RULES]:
        for name, matchers in re.findall(r"\b(hangup_\w+)(\{.*?\})?", query):
            labels = documented[name.removesuffix("_bucket")].labels
            for label, values in re.findall(r'(\w+)[=!~]+"([^$].*?)"', matchers):
                assert set(values.split("|")) <= labels[label], name


def test_every_alert_has_its_runbook_entry():
    alerts = [rule for rule in ALL_RULES if "alert" in rule]
    entries = re.findall(r"^### (Hangup\w+)$", (ROOT / "docs/alerts.md").read_text(), re.MULTILINE)
    assert set(entries) == {rule["alert"] for rule in alerts}
