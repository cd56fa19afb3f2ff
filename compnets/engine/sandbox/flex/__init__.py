"""`flex_attention` as plain tensor code, which the search and both provers follow like any other.

torch has two kernels. The eager one asks `mask_mod` about every pair of positions. The fused one walks the
block lists: it skips a block that is not listed, and does not ask `mask_mod` in one that is listed as full.

`pairs` evaluates a `mask_mod` or a `score_mod` on all pairs at once. `blocks` says which pairs each kernel
attends to, and `attention` attends to them. `arguments` is about a `BlockMask` in a subject's example.
"""
