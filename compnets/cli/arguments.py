"""The list of commands."""

from argparse import ArgumentParser
from typing import Any

from compnets import __version__
from compnets._support.files import guarding_inputs
from compnets.cli import (
    audit,
    certify,
    check,
    compare,
    compile,
    decode,
    deform,
    depends,
    evaluate,
    held_out_pair,
    hodge,
    leakage,
    perplexity,
    replay,
    report,
    study,
    train,
    words,
)

_STATUSES = "Exit status: 0 all passed, 1 something falsified, 2 bad input or error, 3 inconclusive."


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="compnets", description="Test the structure that a neural network claims.", epilog=_STATUSES
    )
    parser.add_argument("--version", action="version", version=f"compnets {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add(commands, "check", check, "search for a counterexample to each law")
    _add(commands, "replay", replay, "run a saved counterexample again")
    _add(commands, "depends", depends, "draw which inputs each output may read")
    falsify = _subparser(commands, "falsify", "train a model and run a protocol built to break its claim")
    protocols = falsify.add_subparsers(required=True, metavar="PROTOCOL")
    _add(
        protocols, "held-out-pair", held_out_pair, "track a group through token pairs never seen in training"
    )
    combinations = "hold ordered pairs out of your own sequences, beside a random split"
    _add(protocols, "held-out-combinations", study, combinations, kind="HeldOutCombinations")
    _add(protocols, "ablation", study, "find which components earn a model's gain", kind="Ablation")
    _add(
        protocols, "extrapolation", study, "train on short inputs and test on long ones", kind="Extrapolation"
    )
    _add(protocols, "leakage", leakage, "find whether a language model's loss rests on the future")
    _add(commands, "compare", compare, "give verdicts from a table of finished runs")
    _add(commands, "perplexity", perplexity, "measure a language model on text")
    _add(commands, "train", train, "train CCT through its seven phases")
    _add(commands, "evaluate", evaluate, "score a language model on lm-eval's tasks")
    _add(commands, "report", report, "write one HTML page for a check or for a folder of runs")
    _add(commands, "audit", audit, "check the labels of a word-problem file, and its overlap with another")
    _add(commands, "certify", certify, "write a trained tracker's certificate for Agda")
    _add(commands, "words", words, "write a word-problem file")
    _add(commands, "compile", compile, "turn a space into a decoder that composes at any weights")
    _add(commands, "decode", decode, "write the loop of a word")
    _add(commands, "deform", deform, "write the homotopy between two equal words")
    _add(commands, "hodge", hodge, "split the flow on a network into gradient and cycle parts")
    return parser


def _add(group: Any, name: str, command: Any, summary: str, **options: str) -> None:
    parser = _subparser(group, name, summary)
    command.add_arguments(parser, **options)
    parser.set_defaults(run=guarding_inputs()(command.run))


def _subparser(group: Any, name: str, summary: str) -> Any:
    # Abbreviated flags would break as soon as a later release adds a similar one.
    return group.add_parser(name, help=summary, description=summary, epilog=_STATUSES, allow_abbrev=False)
