"""What each finding means, the doubts that fail the sweep, and the page that reports it."""

import re
from collections import Counter, defaultdict

from compnets.engine.proof.trusted.stops import ROUTED

CONFIRMED = 1e-4  # of the logits' size; plain float32 rounding stays ten times below it
OUTCOMES = ("passed", "falsified", "inconclusive", "error")

# Each group: the architectures, the laws that they break, whether that is by design, and why.
FINDINGS = [
    (
        "cpmant",
        "causal padding-invariant streaming",
        "partly",
        "It treats the whole input as context, which attends both ways. "
        "The mask is not what marks its padding, and by design a cached call expects the whole text again.",
    ),
    ("xlm", "causal streaming", "yes", "Its default configuration has `causal=False`."),
    ("xlnet", "causal streaming", "yes", "Without a permutation mask its attention goes both ways."),
    (
        "openai-gpt",
        "causal",
        "no",
        "Its mask is -10,000, which scores outweigh at large weights. The failed proof aims the search.",
    ),
    (
        "prophetnet",
        "causal padding-invariant streaming",
        "no",
        "The states behind its relative position bias change with later tokens, and its outputs with "
        "the length. The leak is under 1e-6 of the logits at the initial weights, and 3% at moved ones.",
    ),
    (
        "axk2 deepseek_v32 doge dots3_note_text glm_moe_dsa hy_v4",
        "padding-invariant streaming",
        "no",
        "Sparse attention keeps the top k keys, and `topk` breaks ties by the length of the row. "
        "With a stable "
        "sort the gap is rounding. A tiny indexer ties far more often than a real one.",
    ),
    (
        "qwen4_exp qwen4_exp_text",
        "padding-invariant streaming",
        "no",
        "The same ties. With a stable sort the gap in streaming is rounding.",
    ),
    (
        "falcon_mamba jamba mamba",
        "streaming",
        "no",
        "A continuation of several tokens differs from the full pass. One token at a time agrees.",
    ),
    (
        "mamba2",
        "streaming",
        "no",
        "A padded batch that is continued from its cache differs from the full pass.",
    ),
    (
        "bamba",
        "streaming",
        "no",
        "Positions restart with each call unless `position_ids` are given, as `generate` does.",
    ),
    (
        "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl",
        "streaming",
        "partly",
        "Only after a padding token in the text: the full pass skips its position, and the cache counts it.",
    ),
    (
        "moshi",
        "streaming",
        "unclear",
        "The cache slides a window, and the full pass without a mask does not.",
    ),
    (
        "recurrent_gemma",
        "streaming",
        "no",
        "Positions restart unless `position_ids` are given, and a continuation of several tokens forgets the "
        "convolution's state.",
    ),
    ("rwkv", "streaming", "no", "A one-token step broadcasts its state across the batch. One row agrees."),
]
# Causal as far as a search can tell, and why the prover cannot.
UNPROVED = [
    (
        "axk2 deepseek_v32 doge dots3_note_text glm_moe_dsa hy_v4 "
        "qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text",
        "Sparse attention: the mask is built from the top k scores, so it is no constant.",
    ),
    ("deepseek_v4", "Experts are looked up in a table, so their ids have no known bounds."),
    ("longcat_flash", "Experts' ids pass through a floor division, which loses their bounds."),
    ("jetmoe", "Python splits the tokens by each expert's count."),
    ("rwkv", "A call rescales its weights and sets a flag that the next one reads."),
]


def doubts(results):
    explained = {
        (kind, law) for kinds, laws, *_ in FINDINGS for kind in kinds.split() for law in laws.split()
    }
    for kind, laws in results.items():
        for law, row in laws.items():
            alarm, plain = row["outcome"] == "falsified", row.get("plain")
            if alarm and not (plain or 0) > CONFIRMED:
                yield f"UNCONFIRMED by plain torch: {row['text']}"
            if alarm and (kind, law) not in explained:
                yield f"UNEXPLAINED: {kind} breaks {law}"
            if row["outcome"] == "passed" and not (plain is not None and plain <= CONFIRMED):
                yield f"MISSED: {kind} passes {law}, and plain torch gives {plain or row['plain_error']}"
            if row.get("proved_too") or row.get("plain_where_proved", 0) > CONFIRMED:
                yield f"WRONGLY PROVED: {kind}"


def page(results, version):
    built = {kind: laws for kind, laws in results.items() if laws}
    sections = (
        _method(results, built, version),
        _tallies(built),
        _proofs({kind: laws["causal"] for kind, laws in built.items() if "causal" in laws}),
        _findings(built),
        _undecided(built),
        ["## Not built\n", _names(kind for kind in results if kind not in built) + "."],
    )
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _method(results, built, version):
    return [
        "# Language models in transformers\n",
        f"Written by `python -m tests.architectures --page docs/transformers.md`, with transformers "
        f"{version}.\n",
        f"{len(built)} of its {len(results)} causal-LM architectures build from a shrunken default "
        "configuration: random weights, width 32, two or four layers, windows and chunks of 8. Each law is "
        "searched at lengths up to 40 and effort 0.1, and a proof has no limit of length. A finding is "
        "about that tiny copy, called with no more "
        "than `input_ids`, a mask or a cache; we have not tried the released weights. `equivalent` compares "
        "eager attention with SDPA, where a model has both.\n",
        "Plain torch repeats each check, in `tests/architectures/confirm.py`. The run fails if "
        "that does not confirm an alarm, or shows a fault that was passed.",
    ]


def _tallies(built):
    tallies = defaultdict(Counter)
    for laws in built.values():
        for law, row in laws.items():
            tallies[law][row["outcome"]] += 1
    rows = [(law, tally.total(), *(tally[each] for each in OUTCOMES)) for law, tally in tallies.items()]
    return [
        *_table(("Law", "models checked", *OUTCOMES), rows),
        "\nA run may be given some laws or some architectures alone, and the table counts what was run. A "
        "finding "
        "under another law stands as plain torch confirmed it, until a run says otherwise.",
    ]


def _proofs(rows):
    proved = {kind: row for kind, row in rows.items() if row["evidence"] == "proved"}
    routed = [kind for kind, row in proved.items() if ROUTED in row["assumes"]]
    leaking = [kind for kind, row in rows.items() if row["outcome"] == "falsified"]
    largest = max((row["plain_where_proved"] for row in proved.values()), default=0)
    stopped = defaultdict(list)
    for kind, row in rows.items():
        if row["evidence"] in ("bounded", "searched"):
            why = next((why for kinds, why in UNPROVED if kind in kinds.split()), _reason(row["unproved"]))
            stopped[row["evidence"], why].append(f"{kind} ({_stop(row['unproved'])})")
    table = [(evidence, why, _names(kinds)) for (evidence, why), kinds in sorted(stopped.items())]
    return [
        "## Proved causal\n",
        f"{len(proved)} are [proved](proofs.md) at every size and mask, in both modes, {len(routed)} of "
        f"them through sorted expert "
        f"routing. Of the {len(leaking)} that leak, the prover alone proves "
        f"{sum(rows[kind]['proved_too'] for kind in leaking) or 'none'}. In each region and at moved "
        f"weights, plain torch finds a gap of at most {largest:.0e} of the logits' size.\n",
        _names(proved) + ".\n",
        "## What stopped the other proofs\n",
        *_table(("Evidence", "Why", "Architecture, and where the proof stops"), table),
    ]


def _findings(built):
    def breaks(kind, law):
        """Plain torch confirmed each finding, so it stands until a run says otherwise."""
        return kind in built and built[kind].get(law, {"outcome": "falsified"})["outcome"] == "falsified"

    rows = []
    for kinds, laws, design, why in FINDINGS:
        found = [(kind, law) for kind in kinds.split() for law in laws.split() if breaks(kind, law)]
        if found:
            rows.append((*(_names(dict.fromkeys(each)) for each in zip(*found, strict=True)), design, why))
    return ["## Findings\n", *_table(("Architecture", "Breaks", "By design", "Why"), rows)]


def _undecided(built):
    rows = [
        (kind, law, row["outcome"], _cause(row["text"]))
        for kind, laws in built.items()
        for law, row in laws.items()
        if row["outcome"] in ("inconclusive", "error")
    ]
    return rows and ["## No verdict on one law\n", *_table(("Architecture", "Law", "Outcome", "Cause"), rows)]


def _table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return [f"| {' | '.join(str(cell).replace('|', '/') for cell in line)} |" for line in lines]


def _names(kinds):
    return ", ".join(kinds) or "none"


def _stop(note):
    """The line, or else the attribute."""
    lines = re.findall(r"\((\S+\.py), line (\d+)\)", note)
    return "{}:{}".format(*lines[-1]) if lines else note.rpartition(" at ")[2]


def _reason(note):
    """Without the mode, the sizes and the line."""
    reason = re.split(r", at |, through |; ", re.sub(r"^.*? mode(?: at [^:]*:)?,? ", "", note))[0]
    reason = re.sub(r" at batch .*", "", reason).replace(
        "solver finds that it may fail", "solver cannot rule out a fault, and real runs show none"
    )
    return f"{reason[:1].upper()}{reason[1:]}."


def _cause(text):
    line = next(line for line in text.splitlines() if line.strip().startswith("cause"))
    return line.strip().removeprefix("cause").rpartition("mode: ")[2].strip()[:160]
