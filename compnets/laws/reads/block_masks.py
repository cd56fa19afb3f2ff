"""The block lists that `flex_attention` is given say what their `mask_mod` says."""

from functools import partial
from typing import get_args

from compnets._support.errors import CompnetsError
from compnets.engine.law import Case, Clause, Equation, Law, Model, Profile, Remarks, Scope, Tensors, variant
from compnets.engine.sandbox.flex.attention import Kernel
from compnets.engine.sandbox.sandbox import Sandbox
from compnets.laws.real_positions import at_real_positions
from compnets.subjects.axes import BATCH
from compnets.subjects.signature import Signature
from compnets.subjects.structure import Padding

_HINT = (
    "a block list disagrees with its mask_mod. The usual causes are B=None or H=None with a mask_mod that "
    "uses b or h, a mask that is used after what its mask_mod reads has changed, and lists made by hand"
)


class BlockMasks(Law):
    """The model gives the same outputs under both kernels of `flex_attention`. It needs no GPU.

    The compiled kernel skips the blocks that a `BlockMask` does not list, and does not ask `mask_mod` in
    those that it lists as full. The eager one asks `mask_mod` alone.

    >>> import compnets, torch
    >>> from torch.nn.attention.flex_attention import create_block_mask, flex_attention
    >>> def attend(x):  # each head has its own window, but the lists are made for the first alone
    ...     heads, length = torch.stack([x, x], 1), x.shape[1]
    ...     near = lambda b, h, q, k: (q - k).abs() <= 200 * h
    ...     mask = create_block_mask(near, None, None, length, length, "cpu")
    ...     return flex_attention(heads, heads, heads, block_mask=mask).sum(1)
    >>> compnets.check(compnets.Subject(attend, compnets.features(4)), "block-masks").outcome
    'falsified'
    """

    name = "block-masks"
    _tries_optional_mask = _sets_the_kernel = True

    def _clauses(self, profile: Profile) -> list[Clause]:
        flex = profile.sandbox.caller.flex
        if not flex.has_block_mask:
            raise CompnetsError("this law does not apply: the model gives flex_attention no block mask")
        # A block is skipped wrongly when one row is unlike another, and only in an input longer than a block.
        scope = Scope(modes=self._modes, least_batch=2 if len(profile.sizes.get(BATCH, ())) > 1 else 1)
        statement = "f(x) under the fused kernel of flex_attention = f(x) under the eager one"
        sides = partial(_sides, profile.sandbox)
        return [Equation(self.name, statement, sides, scope=scope, remarks=Remarks(hint=_HINT))]


def _sides(sandbox: Sandbox, model: Model, case: Case) -> tuple[Tensors, Tensors]:
    left, right = Tensors(), Tensors()
    for number, values in enumerate([case.x, *_with_a_short_first_row(model.signature, case.x)]):
        for side, kernel in zip((left, right), get_args(Kernel), strict=True):
            with sandbox.caller.flex.using(kernel):
                side |= variant(
                    at_real_positions(model.signature, model.outputs, values, model(values)), number
                )
    return left, right


def _with_a_short_first_row(signature: Signature, values: Tensors) -> list[Tensors]:
    """Lists that were made for the first row then lack blocks that the others need."""
    masks, sizes = signature.of_kind(Padding), signature.sizes(values)
    if not masks or signature.given or any(getattr(mask, "longest_first", False) for _, mask in masks):
        return []
    short = dict(values)
    for leaf, mask in masks:
        real = mask.is_real(leaf, values[leaf.name], sizes[mask.axis(leaf)]).clone()
        real[0] &= real[0].cumsum(0) == (real[0].sum() if mask.side == "left" else 1)
        short[leaf.name] = mask.encode(leaf, real, sizes).to(values[leaf.name])
    return [short]
