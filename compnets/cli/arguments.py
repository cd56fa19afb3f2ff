"""The commands and their flags."""

import argparse
from pathlib import Path
from typing import Any

from compnets import __version__

_STATUSES = "Exit status: 0 all passed, 1 something falsified, 2 bad input or error, 3 inconclusive."
_LANGUAGE_MODELS = (
    "hf:ID, cct:ID (CCT around that GPT-2), a checkpoint, cct-tiny, cct-tiny-unmasked or file.py:name"
)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="compnets", description="Test the structure that a neural network claims.", epilog=_STATUSES
    )
    parser.add_argument("--version", action="version", version=f"compnets {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        group: "argparse._SubParsersAction[argparse.ArgumentParser]", name: str, summary: str
    ) -> argparse.ArgumentParser:
        # Abbreviated flags would break as soon as a later release adds a similar one.
        return group.add_parser(name, help=summary, description=summary, epilog=_STATUSES, allow_abbrev=False)

    _check_arguments(command(commands, "check", "search for a counterexample to each law"))
    _replay_arguments(command(commands, "replay", "run a saved counterexample again"))
    falsify = command(commands, "falsify", "train a model and run a protocol built to break its claim")
    protocols = falsify.add_subparsers(required=True, metavar="PROTOCOL")
    _held_out_arguments(
        command(protocols, "held-out-pair", "track a group through token pairs never seen in training")
    )
    _study_arguments(command(protocols, "ablation", "find which components earn a model's gain"), "Ablation")
    _study_arguments(
        command(protocols, "extrapolation", "train on short inputs and test on long ones"), "Extrapolation"
    )
    _leakage_arguments(
        command(protocols, "leakage", "find whether a language model's loss rests on the future")
    )
    _perplexity_arguments(command(commands, "perplexity", "measure a language model on text"))
    _train_arguments(command(commands, "train", "train CCT through its seven phases"))
    _evaluate_arguments(command(commands, "evaluate", "score a language model on lm-eval's tasks"))
    _report_arguments(command(commands, "report", "write one HTML page for the results in a folder"))
    _audit_arguments(
        command(commands, "audit", "check the labels of a word-problem file, and its overlap with another")
    )
    _certify_arguments(command(commands, "certify", "write a trained tracker's certificate for Agda"))
    _words_arguments(command(commands, "words", "write a word-problem file"))
    _compile_arguments(
        command(commands, "compile", "turn a space into a decoder that composes at any weights")
    )
    _decode_arguments(command(commands, "decode", "write the loop of a word"))
    _deform_arguments(command(commands, "deform", "write the homotopy between two equal words"))
    _hodge_arguments(command(commands, "hodge", "split the flow on a network into gradient and cycle parts"))
    return parser


def _check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("check", "run_check"))
    parser.add_argument(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="file.py:name, package.module:name, hf:ID_OR_FOLDER, or a built-in such as torus-transport",
    )
    parser.add_argument(
        "--law",
        action="append",
        default=[],
        metavar="NAME",
        help="causal, functorial, batch-independent, padding-invariant, deterministic, streaming, live, "
        "device-agnostic, passthrough, equivariant, channels-alive, channels-orthogonal, channels-separate; "
        "with --group, homomorphism, relations or commutators; or your own as file.py:name; may be repeated "
        "(default: the laws that the subject declares, or else those that apply to it)",
    )
    parser.add_argument(
        "--channel",
        action="append",
        default=[],
        metavar="PATH",
        help="such as 'layers.*.cycle'; may be repeated",
    )
    add = parser.add_argument
    add(
        "--branch",
        action="append",
        default=[],
        metavar="PATH[=identity]",
        help="check passthrough for this added branch, whose output is added to a stream or, "
        "with =identity, is the stream; may be repeated",
    )
    add("--pad", type=int, metavar="TOKEN", help="the token that pads")
    add("--weights", type=Path, metavar="FILE", help="a safetensors checkpoint to load first")
    add(
        "--expect-failure",
        action="append",
        default=[],
        metavar="LAW=REASON",
        help="succeed if this law is falsified, and fail once it passes; may be repeated",
    )
    _write_test_argument(parser)
    _group_arguments(parser, "generators")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--tokens", type=int, metavar="VOCAB", help="the model takes [B, T] ids below VOCAB")
    inputs.add_argument("--features", type=int, metavar="DIM", help="the model takes [B, T, DIM] features")
    parser.add_argument(
        "--max-len", type=int, metavar="N", help="longest input (default: 520, or the model's limit)"
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="seed of the search (default: COMPNETS_SEED, or 0)"
    )
    parser.add_argument("--effort", type=float, default=1.0, metavar="X", help="scales the number of cases")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def _replay_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("check", "run_replay"))
    parser.add_argument("file", type=Path, metavar="FILE", help="a .safetensors file that `check` saved")
    parser.add_argument(
        "--target", metavar="TARGET", help="the model to run (default: the one that FILE names)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result here")
    _write_test_argument(parser)


def _write_test_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--write-test", type=Path, metavar="FILE.py", help="write the first failure as a stand-alone test"
    )


def _held_out_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("falsify", "run_held_out_pair"))
    _group_arguments(parser, "generators, or group with --train", default="S3xS3")
    _forbid_argument(parser, "default: 0,2 and 2,0 where the group allows")
    add = parser.add_argument
    add(
        "--model",
        action="append",
        default=[],
        metavar="M",
        help="projected (the default), projected-soft, bag, gru, ssm, transformer or householder, "
        "the last five also with -prototype; or file.py:name, called as name(vocab, "
        "classes); may be repeated",
    )
    add(
        "--horizons",
        type=_counts,
        default=(),
        metavar="N,N",
        help="test lengths (default: 4096 to 1048576 for an automaton, else 64 and 1024)",
    )
    add("--exact-horizons", action="store_true", help="do not add an odd neighbour to each even horizon")
    add("--test-words", type=int, default=50, metavar="N", help="for each seed and horizon (default: 50)")
    add("--supervision", choices=("prefix", "final", "local"), default="prefix")
    add(
        "--budget",
        choices=("paper", "small", "standard", "fair"),
        help="default: small for projected, else standard",
    )
    add("--train-words", type=int, metavar="N", help="overrides the budget")
    add("--train-length", type=int, metavar="N", help="overrides the budget")
    add("--steps", type=int, metavar="N", help="overrides the budget")
    add(
        "--train",
        type=Path,
        metavar="FILE",
        help="train on the rows of a word-problem file that avoid the patterns",
    )
    add(
        "--diagnostics",
        type=_counts,
        nargs="?",
        const=(2048,),
        default=(),
        metavar="N,N",
        help="also run the diagnostics at these lengths (2048)",
    )
    _runner_arguments(parser)


def _study_arguments(parser: argparse.ArgumentParser, kind: str) -> None:
    parser.set_defaults(run=("falsify", "run_study"), kind=kind)
    parser.add_argument(
        "study", metavar="file.py:name", help=f"a compnets.protocols.{kind}, or a function that returns one"
    )
    _runner_arguments(parser)


def _language_arguments(parser: argparse.ArgumentParser, function: str) -> None:
    parser.set_defaults(run=("language", function))
    parser.add_argument(
        "--text",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="plain text; may be repeated (default: Python's help topics)",
    )


def _own_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", type=Path, metavar="FILE", help="a safetensors checkpoint to load first")
    add(
        "--tokenizer", metavar="ID", help="of a file.py:name model, from the hub or a folder (default: bytes)"
    )


def _perplexity_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_LANGUAGE_MODELS)
    _own_model_arguments(parser)
    _language_arguments(parser, "run_perplexity")
    add("--context", type=int, default=256, metavar="N", help="tokens a window (default: 256)")
    add("--windows", type=int, metavar="N", help="the first N, which do not overlap (default: all)")
    add("--gpu", action="store_true", help="run on CUDA, or fail")
    add("--json", type=Path, metavar="FILE", help="also write the result here")


def _leakage_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=_LANGUAGE_MODELS)
    add("--model", action="append", default=[], metavar="MODEL", help="the same; may be repeated")
    _language_arguments(parser, "run_leakage")
    add("--context", type=int, default=32, metavar="N", help="tokens a window (default: 32)")
    add("--windows", type=int, default=32, metavar="N", help="to score (default: 32)")
    _own_model_arguments(parser)
    add(
        "--steps", type=int, metavar="N", help="train first (default: 2000 for cct-tiny and its twin, else 0)"
    )
    add("--train", type=Path, action="append", default=[], metavar="FILE", help="default: the rest of --text")
    _runner_arguments(parser, "3 with training, else 1")


def _train_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="cct:ID, cct-tiny, cct-tiny-unmasked or a checkpoint")
    _language_arguments(parser, "run_train")
    add("--valid", type=Path, action="append", default=[], metavar="FILE", help="default: the end of --text")
    add("--config", type=Path, metavar="FILE.toml", help="the fields of compnets.protocols.PhasedTraining")
    add(
        "--steps",
        type=int,
        metavar="N",
        help="of all phases together (default: 215000, or 2000 from scratch)",
    )
    _runner_arguments(parser, "1")


def _evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("lm_eval", "run_evaluate"))
    add = parser.add_argument
    add("model", metavar="MODEL", help=_LANGUAGE_MODELS)
    _own_model_arguments(parser)
    add(
        "--task",
        action="append",
        default=[],
        metavar="NAME",
        help="may be repeated (default: arc_easy, hellaswag, blimp, lambada_openai and copa)",
    )
    add("--include-path", type=Path, metavar="DIR", help="a folder with tasks of your own")
    add("--limit", type=int, metavar="N", help="examples a task")
    add("--context", type=int, default=256, metavar="N", help="default: 256")
    add("--gpu", action="store_true", help="run on CUDA, or fail")
    add("--json", type=Path, metavar="FILE", help="also write the scores here")


def _runner_arguments(parser: argparse.ArgumentParser, seeds: str = "5, or the study's own") -> None:
    add = parser.add_argument
    add("--seeds", type=int, metavar="COUNT", help=f"how many seeds (default: {seeds})")
    add("--first-seed", type=int, metavar="N", help="default: 0")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the results folder; an unfinished run in it resumes",
    )
    add("--gpu", action="store_true", help="run on CUDA, or fail")
    add("--jobs", type=int, metavar="N", help="cells at once (default: one a core up to 8, or one a card)")
    add("--slurm", action="store_true", help="run the cells as a Slurm job array")
    add(
        "--slurm-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="such as partition=gpu or time=600; implies --slurm",
    )
    add(
        "--checkpoint-seconds",
        type=float,
        default=60.0,
        metavar="S",
        help="time between checkpoints (default: 60)",
    )


def _report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("report", "run_report"))
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: DIR/report.html")


def _audit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("words", "run_audit"))
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a CSV file with the columns input and target"
    )
    _group_arguments(parser, "group", required=True)
    _forbid_argument(parser, "FILE fails if a row contains one")
    parser.add_argument("--against", type=Path, metavar="FILE", help="the other side of a split")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result here")


def _certify_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("certify", "run_certify"))
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN", help="a folder that `falsify held-out-pair` wrote")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="for Tracker.agda and the modules that it needs",
    )
    add("--model", metavar="M", help="default: the run's first")
    add("--seed", type=int, metavar="N", help="default: the run's first")
    add("--group", metavar="G", help="needed only if the run's group came from a table")
    add("--check", action="store_true", help="also run Agda on it")


def _words_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("words", "run_words"))
    _group_arguments(parser, "group", required=True)
    _forbid_argument(parser, "no word contains one")
    add = parser.add_argument
    add("--test", action="store_true", help="every word contains all the patterns instead")
    add("--length", type=int, required=True, metavar="N")
    add("--count", type=int, required=True, metavar="N")
    add("--seed", type=int, default=0, metavar="N")
    add("--out", type=Path, required=True, metavar="FILE")


def _compile_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("loops", "run_compile"))
    add = parser.add_argument
    add(
        "spec",
        metavar="SPEC",
        help="a presentation such as '<a, b | ab = ba>'; a TOML file; an Agda file; "
        "or circle, torus, torus-N, wedge, wedge-N, klein, rp2 or genus-N",
    )
    add("--out", type=Path, metavar="DIR", help="for the decoder")
    add("--agda", type=Path, metavar="FILE.agda", help="write the space as a higher inductive type")
    add(
        "--curves",
        type=Path,
        metavar="FILE",
        help="train on a CSV file with the columns word, curve, x, y, ...",
    )
    add("--steps", type=int, default=500, metavar="N", help="of training (default: 500)")
    _decimal_argument(parser)
    add("--force", action="store_true", help="replace a trained decoder in DIR, or FILE.agda")


def _decode_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("loops", "run_decode"))
    _loop_arguments(parser, "word")
    parser.add_argument("--close", action="store_true", help="repeat the base point at the end")
    parser.add_argument(
        "--shortest", action="store_true", help="among obstacles: do not return to the base between letters"
    )


def _deform_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("loops", "run_deform"))
    _loop_arguments(parser, "first", "second")
    parser.add_argument("--steps", type=int, default=16, metavar="N", help="frames a rewrite (default: 16)")


def _loop_arguments(parser: argparse.ArgumentParser, *words: str) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a compiled decoder")
    for word in words:
        parser.add_argument(word, metavar="WORD", help="such as abA or 'a b a^-1': capitals are inverses")
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="a header, then one point a line")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf file")


def _hodge_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("hodge", "run_hodge"))
    add = parser.add_argument
    add(
        "file", type=Path, metavar="FILE", help="a TNTP flow file, or a CSV file with source, target and flow"
    )
    add("--separate", action="store_true", help="keep each link as an edge, and do not net two-way links")
    add("--flow", metavar="COLUMN", help="default: the one called flow, volume or the like")
    add("--weight", metavar="COLUMN", help="of each edge in the inner product (default: 1)")
    add(
        "--triangles", action="store_true", help="fill every triangle, and split cycle into curl and harmonic"
    )
    add(
        "--boundary",
        action="append",
        default=[],
        metavar="NODE",
        help="split gradient in two; may be repeated",
    )
    _decimal_argument(parser)
    add("--json", type=Path, metavar="FILE", help="also write the energies here")
    add("--out", type=Path, metavar="DIR", help="write energies, potentials, each edge's parts and a plot")


def _decimal_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', if the file leaves it open"
    )


def _group_arguments(parser: argparse.ArgumentParser, alphabet: str, **options: Any) -> None:
    parser.add_argument(
        "--group",
        metavar="G",
        help="Sn, An, Zn, Dn, Q8, a product such as S3xS5, '<(0 1), (0 1 2)>', or a Cayley table's CSV file",
        **options,
    )
    parser.add_argument(
        "--alphabet",
        type=_alphabet,
        metavar="A",
        help=f"what tokens stand for: generators, group, or elements such as 1,3 (default: {alphabet})",
    )


def _forbid_argument(parser: argparse.ArgumentParser, effect: str) -> None:
    parser.add_argument(
        "--forbid",
        action="append",
        default=[],
        metavar="PATTERN",
        help="tokens such as 0,2, or a template (reversed, commutator, inverse-cancellation, "
        f"reduced-word, same-multiset) such as commutator:0,1; may be repeated; {effect}",
    )


def _counts(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not whole numbers parted by commas") from None


def _alphabet(text: str) -> str | list[int]:
    return text if text in ("generators", "group") else _counts(text)
