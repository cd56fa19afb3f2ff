"""Law results as terminal text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_INPUTS, _NAMES = 10, 12  # the most that are listed
_HALVES = {"bfloat16": "cast to bfloat16", "autocast": "under autocast to bfloat16"}


def render_result(result: Mapping[str, Any]) -> str:
    heading = f"{result['outcome'].upper()}  {result['law']}  {result['subject']}"
    if result.get("variant"):
        heading += f"  ({result['variant']})"
    return "\n".join([heading, *(f"  {label:<9} {text}" for label, text in result_rows(result))])


def result_rows(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The labelled lines under a result's heading."""
    rows: list[tuple[str, str]] = []
    if result["parts"]:
        rows.append(("parts", ", ".join(f"{part} {outcome}" for part, outcome in result["parts"].items())))
    if found := result["counterexample"]:
        rows += _counterexample(found)
    if result["message"]:
        rows.append(("note" if result["outcome"] in ("passed", "falsified") else "cause", result["message"]))
    if proof := result.get("proof"):
        rows += _proved(proof)
    if result["searched"].get("lengths") and (not found or found["dead"]):
        rows += _searched(result["searched"], result["seed"])
    rows += [("note", note) for note in result["notes"]]
    if result["outcome"] != "falsified":  # a counterexample stands, whatever else was left out
        rows += [("unchecked", sentence) for sentence in result["not_checked"]]
    if reason := result["expected_failure"]:
        now = {"falsified": "to fail", "passed": "to fail, but it passes: remove the expectation"}
        rows.append(("expected", f"{now.get(result['outcome'], 'to be falsified')} ({reason})"))
    if found and found["replay"]:
        rows.append(("replay", found["replay"]))
    return rows


def _counterexample(found: Mapping[str, Any]) -> list[tuple[str, str]]:
    cut = "" if found["cut"] is None else f", cut {found['cut']}"
    rows = [("equation", found["equation"])]
    if dead := found["dead"]:
        more = f" and {len(dead) - _NAMES} more" if len(dead) > _NAMES else ""
        return [
            *rows,
            ("dead", ", ".join(dead[:_NAMES]) + more),
            ("input", f"any, such as {found['inputs'][0]}"),
            ("setting", f"{found['mode']} mode, from the initial weights, {found['precision']}"),
            (
                "gradient",
                f"at most {found['error']:.2g} of the output's size, beside noise of {found['noise']:.2g}",
            ),
            *_where(found),
        ]
    sizes = found["sizes"] or {"length": found["length"], "batch": found["batch"]}
    rows.append(("input", ", ".join(f"{axis} {size}" for axis, size in sizes.items()) + cut))
    rows += [("", text) for text in found["inputs"][:_INPUTS]]
    if found["element"]:
        rows.append(("element", found["element"]))
    if faults := [f"{path} ({fault})" for path, fault in found["channels"].items()]:
        rows.append(("channels", ", ".join(faults[:_NAMES]) + (", ..." if len(faults) > _NAMES else "")))
        rows.append(("measured", f"{found['error']:.2g}, beside rounding noise of {found['noise']:.2g}"))
    precision = _HALVES.get(found["half"], found["precision"])
    rows.append(("setting", f"{found['mode']} mode, {found['weights']} weights, {precision}"))
    if found["warm_up"]:
        rows.append(("", f"in the model's second call, after one of length {found['warm_up']}"))
    if found["position"] is not None:
        left, right = ("-inf" if side is None else f"{side:.9g}" for side in (found["left"], found["right"]))
        output = "output" if found["output"] in (None, "return") else found["output"]
        rows.append(("worst", f"at {output} index {found['position']}: {left} against {right}"))
        rows.append(("error", f"{found['error']:.2g}, beside measured noise of {found['noise']:.2g}"))
    return rows + _where(found)


def _where(found: Mapping[str, Any]) -> list[tuple[str, str]]:
    if found["submodule"] is None:
        return []
    place = found["submodule"] or "the model's own forward"
    if found["before"]:
        place += f": the equation first breaks in what it gives to {found['before']}"
    elif found["position"] is not None and (found["output"] or "return").startswith("return"):
        place += ": the equation first breaks in its output"
    code = found["submodule_class"]
    if found["source"]:
        source = Path(found["source"])
        shown = source.relative_to(Path.cwd()) if source.is_relative_to(Path.cwd()) else source
        code += f", {shown}:{found['line']}"
    return [("where", place), ("", code)]


def _proved(proof: Mapping[str, Any]) -> list[tuple[str, str]]:
    setting = f"in {' and '.join(proof['modes'])} mode" + (
        f", on {proof['device']}" if proof["device"] else ""
    )
    if proof["every_size"]:
        rows = [("proved", f"for every input, weight, size and mask, {setting}")]
        rows += [("", f"also {' and '.join(proof['halves'])}")] * bool(proof["halves"])
    else:
        shapes = sorted(proof["shapes"], key=lambda sizes: list(sizes.values())[::-1])
        listed = ", ".join("x".join(map(str, sizes.values())) for sizes in shapes)
        rows = [("bounded", f"proved for every input and weight, {setting}, but only")]
        rows.append(("", f"at {' x '.join(shapes[0])} = {listed}"))
    return rows + [("assumes", assumption) for assumption in proof["assumes"]]


def _searched(searched: Mapping[str, Any], seed: int) -> list[tuple[str, str]]:
    if "steps" in searched:
        work = f"{_count(searched['tensors'], 'tensor')} over {_count(searched['steps'], 'training step')}"
    else:
        work = _count(searched["cases"], "case")
    sizes = []
    for key, noun, axis in (("lengths", "length", "axis"), ("batch_sizes", "batch size", "batch_axis")):
        if axis not in searched:
            sizes.append(_span(noun, searched[key]))
        elif searched[axis]:
            sizes.append(_span(f"{searched[axis]} size", searched[key]))
    if "tokens" in searched:
        sizes.append(f"{searched['tokens']:,} of {searched['vocab']:,} token ids")
    setting = (
        f"{' and '.join(searched['modes'])} mode, {' and '.join(searched['weights'])} weights, seed {seed}"
    )
    rows = [("searched", f"{work}: {', '.join(sizes)}"), ("", setting)]
    if searched.get("scale") or searched.get("rounding"):
        gap = searched["rounding"]
        error = f"at most {gap:.2g}, measured to be rounding," if gap else "0 in every case,"
        rows.append(("error", f"{error} beside outputs of about {searched['scale']:.2g}"))
    if frozen := searched.get("frozen"):
        rows.append(
            ("", f"in {_count(frozen, 'case')} the sides drew different random numbers, so those were frozen")
        )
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
