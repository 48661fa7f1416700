"""The description of a run that the plugin hands over. docs/report.md lists its fields."""

from typing import Any

Json = dict[str, Any]

_RUN: Json = {"exit_status": None, "errors": [], "other_failures": [], "other_counts": {}, "set_aside": []}
_GPU: Json = {"used": None, "note": ""}
_ITEM: Json = {"repeat": "", "file": None, "line": None, "want": None}
_CASE: Json = {"logs": "", "diagnosis": "", "excluded": False, "peak_vram": None, "where": ""}
_PROBLEM: Json = {"logs": "", "diagnosis": "", "where": "", "timed_out": False}
_LAUNCH: Json = {"peak_vram": None, "vram": None}


def complete(run: Json) -> Json:
    """A copy of ``run`` in which each optional field is present."""
    gpus = [_GPU | gpu for gpu in run["machine"]["gpus"]]
    machine = {"folded": None, **run["machine"], "gpus": gpus}
    return {**_RUN, **run, "machine": machine, "items": [_complete_item(item) for item in run["items"]]}


def _complete_item(item: Json) -> Json:
    cases = [_CASE | case for case in item["cases"]]
    problems = [_PROBLEM | problem for problem in item["problems"]]
    blamed = {entry["logs"] for entry in problems + cases if entry["logs"]}
    launches = []
    for launch in item["launches"]:
        failed = item["outcome"] == "failed" and (launch["logs"] in blamed or not blamed)
        launches.append({**_LAUNCH, "failed": failed, **launch})
    is_suite = item["id"].partition("::")[0].endswith(".toml") and item["id"].count("::") == 1
    return {**_ITEM, "is_suite": is_suite, **item, "cases": cases, "problems": problems, "launches": launches}
