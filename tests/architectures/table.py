"""What each finding means, the doubts that fail the sweep, and the page that reports it."""

from collections import Counter

CONFIRMED = 1e-4  # of the logits' size; plain float32 rounding stays ten times below it
_LAWS = ("causal", "batch-independent", "deterministic", "padding-invariant", "streaming")

# Each group: the architectures, the laws that they break, whether that is by design, and why.
FINDINGS = [
    (
        "cpmant",
        "causal padding-invariant streaming",
        "partly",
        "It treats the whole input as context, which attends both ways. "
        "The mask is not what marks its padding, and by design a cached call expects the whole text again.",
    ),
    ("xlm", "causal", "yes", "Its default configuration has `causal=False`."),
    ("xlnet", "causal streaming", "yes", "Without a permutation mask its attention goes both ways."),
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
        "falcon_mamba jamba mamba",
        "streaming",
        "no",
        "A continuation of several tokens differs from the full pass. One token at a time agrees.",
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
    ("rwkv", "streaming", "no", "A one-token step broadcasts its state across the batch. One row agrees."),
]


def doubts(rows):
    explained = {
        (kind, law) for kinds, laws, *_ in FINDINGS for kind in kinds.split() for law in laws.split()
    }
    for row in rows:
        for law, result in row["laws"].items():
            alarm, plain = result["outcome"] == "falsified", result.get("plain")
            if alarm and not (plain or 0) > CONFIRMED:
                yield f"UNCONFIRMED by plain torch: {result['text']}"
            if alarm and (row["kind"], law) not in explained:
                yield f"UNEXPLAINED: {row['kind']} breaks {law}"
            if result["outcome"] == "passed" and not (plain is not None and plain <= CONFIRMED):
                yield (
                    f"MISSED: {row['kind']} passes {law}, "
                    f"and plain torch gives {plain or result['plain_error']}"
                )


def page(rows, version):
    built = {row["kind"]: row["laws"] for row in rows if row["laws"]}
    tallies = {law: Counter(laws[law]["outcome"] for laws in built.values() if law in laws) for law in _LAWS}
    outcomes = ("passed", "falsified", "inconclusive", "error")
    rounding = [laws["causal"]["rounding"] for laws in built.values() if laws["causal"]["rounding"]]

    def names(kinds):
        return ", ".join(kinds) or "none"

    def broken(kinds, laws):
        return [
            law
            for law in laws.split()
            if any(_outcome(built, kind, law) == "falsified" for kind in kinds.split())
        ]

    undecided = [
        f"| {kind} | {law} | {result['outcome']} | {_cause(result['text'])} |"
        for kind, laws in built.items()
        for law, result in laws.items()
        if result["outcome"] in outcomes[2:]
    ]
    return "\n".join(
        [
            "# Language models in transformers\n",
            "Written by `nox -s architectures -- --page docs/transformers.md`, "
            f"with transformers {version}.\n",
            f"{len(built)} of its {len(rows)} causal-LM architectures build from a shrunken default "
            "configuration: "
            "random weights, width 32, two or four layers, windows and chunks of 8. "
            "Each law searches lengths up to "
            "40 at effort 0.1. A finding is about that tiny copy, "
            "called with no more than `input_ids`, a mask or a "
            "cache; we have not tried the released weights.\n",
            "[A few lines of plain torch](../tests/architectures/confirm.py) repeat every law on "
            "every model. The "
            "session fails if they do not confirm an alarm, or show a fault that was passed.\n",
            f"| Law | {' | '.join(outcomes)} |\n|---|---|---|---|---|",
            *(
                f"| {law} | {' | '.join(str(tally[each]) for each in outcomes)} |"
                for law, tally in tallies.items()
            ),
            f"\n{len(rounding)} pass `causal` with a gap that was measured to be rounding, of at most "
            f"{max(rounding, default=0):.0e}.\n",
            "## Findings\n\n| Architecture | Breaks | By design | Why |\n|---|---|---|---|",
            *(
                f"| {names(kinds.split())} | {names(broken(kinds, laws))} | {design} | {why} |"
                for kinds, laws, design, why in FINDINGS
                if broken(kinds, laws)
            ),
            "\n## No verdict on one law\n\n| Architecture | Law | Outcome | Cause |\n|---|---|---|---|",
            *undecided,
            "\n## Passed every law that applies\n",
            names(
                kind
                for kind, laws in built.items()
                if {each["outcome"] for each in laws.values()} == {"passed"}
            )
            + ".",
            "\n## Not built\n",
            names(row["kind"] for row in rows if not row["laws"]) + ".\n",
        ]
    )


def _outcome(built, kind, law):
    return built.get(kind, {}).get(law, {}).get("outcome")


def _cause(text):
    line = next(line for line in text.splitlines() if line.strip().startswith("cause"))
    return line.strip().removeprefix("cause").rpartition("mode: ")[2].strip().replace("|", "/")[:90]
