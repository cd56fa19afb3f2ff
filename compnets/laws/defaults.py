"""The laws that apply to a subject that names none, and why the others do not."""

from dataclasses import dataclass, field

import torch
from torch import nn

from compnets._support.errors import USER_FAULTS
from compnets.engine.law import Law, Profile
from compnets.engine.sandbox.eager import running_eagerly
from compnets.engine.sandbox.quiet import quiet
from compnets.engine.sandbox.sandbox import Inapplicable, ModelRaised, OutOfMemory, Setting, TimedOut
from compnets.engine.session import Session
from compnets.laws.choice import as_law
from compnets.laws.reads.losses import reads_no_later_input, texts_of
from compnets.laws.reads.target_hidden import predicts_tokens
from compnets.laws.shipping.caches import returns_its_cache
from compnets.laws.shipping.streams import can_stream
from compnets.laws.training.live import Live
from compnets.subjects.axes import BATCH, NODE, TIME, XYZ
from compnets.subjects.roles import Hints
from compnets.subjects.structure import Padding, Segments
from compnets.subjects.subject import Subject

BASIC_LAWS = ("causal", "batch-independent", "live")  # under which a model that does not run is reported


@dataclass
class Defaults:
    names: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(
        default_factory=dict
    )  # laws that a user may have expected, with the reason

    def add(self, name: str, applies: object, otherwise: str = "") -> None:
        if applies:
            self.names.append(name)
        elif otherwise:
            self.skipped[name] = otherwise


def default_laws(session: Session) -> Defaults:
    try:
        with quiet():
            profile = session.profile(Hints())
            with running_eagerly(profile.sandbox):
                return _applicable(profile)
    except (*USER_FAULTS, TimedOut, OutOfMemory):  # each law then meets the same error, and reports it
        return Defaults(list(BASIC_LAWS))


def usual_law(name: str, subject: Subject) -> Law:
    """A default law. Sound models have biases that a softmax or a norm cancels, and no script can say so."""
    if name != "live" or not (subject._is_from_a_script and isinstance(subject.model, nn.Module)):
        return as_law(name)
    return Live(ignore=[each for each, _ in subject.model.named_parameters() if each.endswith("bias")])


def _applicable(profile: Profile) -> Defaults:
    subject, signature, laws = profile.subject, profile.signature, Defaults()
    is_sequence = TIME in profile.sizes
    is_next_token = predicts_tokens(profile)
    timed = profile.outputs_with(TIME)
    # Whoever names a model asks whether it is causal. A script may as well train an encoder.
    if subject._is_from_a_script and timed and not (is_next_token or reads_no_later_input(profile, timed)):
        laws.add(
            "causal", False, "it reads ahead and has no next-token loss; if it must not, add --law causal"
        )
    elif profile.reading.unordered:
        laws.add("causal", False, "the model treats its positions as a set; if they are time, name the axes")
    else:
        # Under a doubt the law is chosen, so that it asks for the axes.
        has_time = subject.time_map or profile.outputs_with(TIME) or (is_sequence and profile.reading.doubt)
        laws.add("causal", has_time, "the output does not grow with the input" * is_sequence)
    is_told = is_sequence and (subject._is_from_a_script or texts_of(profile))
    laws.add("target-hidden", is_next_token, "no next-token loss on the tokens of an input" * bool(is_told))
    has_rows = profile.outputs_with(BATCH) or profile.reading.doubt
    if BATCH in signature.locked and signature.example_sizes.get(BATCH) == 1 and signature.offsets:
        laws.add("batch-independent", False, "its offsets divide one long row")
    else:
        laws.add("batch-independent", has_rows, "no output has a batch axis" * (BATCH in profile.sizes))
    if profile.sandbox.trainable:
        laws.add("live", _has_real_output(profile), "no output has a gradient")
    laws.add("deterministic", True)
    is_masked = (
        subject.pad is not None or signature.of_kind(Padding) or (profile.mask and profile.reading.made_up)
    )
    unsure = [f"if {doubt.name} marks padding, give it a role" for doubt in signature.doubts]
    laws.add("padding-invariant", is_masked, next(iter(unsure), "no mask, lengths or --pad" * is_sequence))
    streams = can_stream(profile) or returns_its_cache(profile, TIME)
    laws.add("streaming", streams, "no stream method, and the call returns no cache" * is_sequence)
    segments = [pair for pair in signature.of_kind(Segments) if pair[0].name in signature.segment_leaves()]
    axes = {axis for leaf, each in segments for axis in (each.axis(leaf), leaf.axes.indexes) if axis}
    laws.add("segment-independent", any(map(profile.outputs_with, axes)))
    laws.add("block-masks", profile.sandbox.caller.flex.has_block_mask)
    laws.add("permutation-equivariant", NODE in profile.sizes)
    # Coordinates that were only guessed from a name are no claim of symmetry.
    laws.add("rotation-equivariant", XYZ in profile.sizes and not profile.reading.inferred)
    laws.add("channels-alive", subject.channels)
    return laws


def _has_real_output(profile: Profile) -> bool:
    """Whether training has an output to differentiate. Labels and their one-hot codes are not that."""
    sandbox = profile.sandbox
    sandbox.load(Setting(mode="train"))
    try:
        outputs = sandbox.forward(sandbox.prepare(profile.resizer.sample({})))
    except (ModelRaised, Inapplicable):
        sandbox.load(Setting())
        outputs = sandbox.forward(sandbox.prepare(profile.resizer.sample({})))
    return any(
        y.requires_grad or (y.is_floating_point() and not torch.equal(y, y.round())) for y in outputs.values()
    )
