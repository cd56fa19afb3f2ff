"""Law results as terminal text."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

_ROWS, _ITEMS, _NAMES = 4, 12, 12


def render_result(result: Mapping[str, Any]) -> str:
    rows: list[tuple[str, str]] = []
    if result["parts"]:
        rows.append(("parts", ", ".join(f"{part} {outcome}" for part, outcome in result["parts"].items())))
    if found := result["counterexample"]:
        rows += _counterexample(found)
    if result["message"]:
        rows.append(("note" if result["outcome"] in ("passed", "falsified") else "cause", result["message"]))
    if result["searched"].get("lengths") and (not found or found["dead"]):
        rows += _searched(result["searched"], result["seed"])
    rows += [("note", note) for note in result["notes"]]
    if reason := result["expected_failure"]:
        now = {"falsified": "to fail", "passed": "to fail, but it passes: remove the expectation"}
        rows.append(("expected", f"{now.get(result['outcome'], 'to be falsified')} ({reason})"))
    if found and found["replay"]:
        rows.append(("replay", found["replay"]))
    heading = f"{result['outcome'].upper()}  {result['law']}  {result['subject']}"
    return "\n".join([heading, *(f"  {label:<9} {text}" for label, text in rows)])


def show_input(x: Any) -> str:
    """A tensor on one line, with long runs and the middle of long axes abbreviated."""
    return _show(x.tolist(), (_ROWS, _ITEMS) if x.ndim <= 2 else (2, _ROWS, _ROWS))


def _show(value: Any, widths: tuple[int, ...]) -> str:
    if not isinstance(value, list):
        return f"{value:.3g}" if isinstance(value, float) else str(value)
    most = widths[0] if widths else _ROWS
    items: list[str] = []
    for text, run in groupby(_show(item, widths[1:]) for item in value):
        count = len(list(run))
        items += [f"{text} (x{count})"] if count > 4 else [text] * count
    if len(items) > most:
        items = [*items[: most // 2], "...", *items[-(most // 2) :]]
    return f"[{', '.join(items)}]"


def _counterexample(found: Mapping[str, Any]) -> list[tuple[str, str]]:
    cut = "" if found["cut"] is None else f", cut {found['cut']}"
    rows = [("equation", found["equation"])]
    if dead := found["dead"]:
        more = f" and {len(dead) - _NAMES} more" if len(dead) > _NAMES else ""
        return [
            *rows,
            ("dead", ", ".join(dead[:_NAMES]) + more),
            ("input", f"any, such as {found['inputs'][0]}"),
            ("setting", f"train mode, from the initial weights, {found['precision']}"),
            (
                "gradient",
                f"at most {found['error']:.2g} of the output's size, beside noise of {found['noise']:.2g}",
            ),
        ]
    rows.append(("input", f"length {found['length']}, batch {found['batch']}{cut}"))
    rows += [("", text) for text in found["inputs"][:4]]
    if faults := [f"{path} ({fault})" for path, fault in found["channels"].items()]:
        rows.append(("channels", ", ".join(faults[:_NAMES]) + (", ..." if len(faults) > _NAMES else "")))
        rows.append(("measured", f"{found['error']:.2g}, beside rounding noise of {found['noise']:.2g}"))
    rows.append(("setting", f"{found['mode']} mode, {found['weights']} weights, {found['precision']}"))
    if found["warm_up"]:
        rows.append(("", f"in the model's second call, after one of length {found['warm_up']}"))
    if found["position"] is not None:
        left, right = ("-inf" if side is None else f"{side:.9g}" for side in (found["left"], found["right"]))
        rows.append(("worst", f"at output index {found['position']}: {left} against {right}"))
        rows.append(("error", f"{found['error']:.2g}, beside measured noise of {found['noise']:.2g}"))
    if found["submodule"] is not None:
        place = found["submodule"] or "the model's own forward"
        shown = f"in what it gives to {found['before']}" if found["before"] else "in its output"
        rows.append(("where", f"{place}: the equation first breaks {shown}"))
    return rows


def _searched(searched: Mapping[str, Any], seed: int) -> list[tuple[str, str]]:
    if "steps" in searched:
        work = f"{_count(searched['tensors'], 'tensor')} over {_count(searched['steps'], 'training step')}"
    else:
        work = _count(searched["cases"], "case")
    sizes = [_span("length", searched["lengths"]), _span("batch size", searched["batch_sizes"])]
    if "tokens" in searched:
        sizes.append(f"{searched['tokens']:,} of {searched['vocab']:,} token ids")
    setting = (
        f"{' and '.join(searched['modes'])} mode, {' and '.join(searched['weights'])} weights, seed {seed}"
    )
    rows = [("searched", f"{work}: {', '.join(sizes)}"), ("", setting)]
    if "rounding" in searched:
        gap = searched["rounding"]
        rows.append(("error", f"at most {gap:.2g}, measured to be rounding" if gap else "0 in every case"))
    for key, what in (("unresolved", "too noisy to judge"), ("not_finite", "NaN or infinite")):
        if searched.get(key):
            rows.append(("left out", f"{_count(searched[key], 'case')} {what}"))
    return rows


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _span(noun: str, values: Sequence[int]) -> str:
    if len(values) == 1:
        return f"{noun} {values[0]}"
    return f"{len(values)} {noun}s from {values[0]} to {values[-1]}"
