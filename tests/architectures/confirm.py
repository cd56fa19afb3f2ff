"""Each law again in plain torch, to confirm alarms and to look for misses. Nothing here imports compnets."""

import copy
import inspect
import math

import torch
from safetensors.torch import load_file
from transformers import DynamicCache

CACHES = ("cache", "past_key_values", "cache_params", "state", "mems")


def causal(model, x, other, cut):
    changed = torch.cat([x[:, :cut], other[:, cut:]], dim=1)
    return logits(model, x)[:, :cut], logits(model, changed)[:, :cut]


def batch_independent(model, x, other, cut):
    return logits(model, x), torch.cat([logits(model, row[None]) for row in x])


def deterministic(model, x, other, cut):
    return logits(model, x), model(input_ids=x, use_cache=False).logits


def padding_invariant(model, x, other, cut):
    lengths = torch.tensor([cut - row * 3 // 2 % cut for row in range(len(x))])
    mask = torch.arange(x.shape[1]) < lengths[:, None]
    padded = [
        logits(model, torch.where(mask, x, filler), attention_mask=mask.long())[:, :cut]
        for filler in (0, other)
    ]
    short = logits(model, (x * mask)[:, :cut], attention_mask=mask[:, :cut].long())
    return torch.cat([each[mask[:, :cut]] for each in padded]), short[mask[:, :cut]].repeat(2, 1)


def streaming(model, x, other, cut):
    name = next(name for name in CACHES if name in inspect.signature(model.forward).parameters)
    makes_its_cache = not set(CACHES).isdisjoint(model(input_ids=x, use_cache=True).keys())

    def cached(sizes):
        cache, outputs, so_far = None if makes_its_cache else DynamicCache(config=model.config), [], x[:, :0]
        for piece in x.split(sizes, dim=1):
            so_far = torch.cat([so_far, piece], dim=1)  # XLM wants the whole text beside its cache
            given = so_far if model.config.model_type == "xlm" else piece
            returned = model(input_ids=given, use_cache=True, **{name: cache})
            cache = next((returned[key] for key in CACHES if key in returned), cache)
            outputs.append(returned.logits)
        return torch.cat(outputs, dim=1)

    whole, chunked = logits(model, x), cached([cut, x.shape[1] - cut])
    return (
        (whole, chunked)
        if chunked.shape != whole.shape
        else (whole.repeat(2, 1, 1), torch.cat([chunked, cached(1)]))
    )


def round_trip(model, x, other, cut):
    logits(model.train(), other)  # what a training step moves beside the weights must be saved too
    torch.manual_seed(1)
    loaded = afresh(model)
    loaded.load_state_dict(model.state_dict())
    return logits(model.eval(), x), logits(loaded.eval(), x)


def equivalent(model, x, other, cut):
    outputs = []
    for attention in ("eager", "sdpa"):
        model.set_attn_implementation(attention)
        outputs.append(logits(model, x))
    return outputs


def afresh(model):
    return type(model)(copy.deepcopy(model.config))


def logits(model, x, **more):
    torch.manual_seed(0)
    return model(input_ids=x, use_cache=False, **more).logits


@torch.no_grad()
def gap(model, law, file=None, cut=None, moved=0.1, shape=(3, 29)):
    """The largest difference as a share of the logits' size, on a saved case or a random one."""
    torch.manual_seed(0)
    if file:
        saved = load_file(file)
        x, other = saved.pop("x/x"), saved.pop("other/x")
        model.load_state_dict({name.removeprefix("weights/"): saved[name] for name in saved}, strict=False)
    else:
        x, other, cut = *torch.randint(3, 90, (2, *shape)), 2 * shape[1] // 3
    for parameter in model.parameters():
        parameter += moved * torch.randn_like(parameter)
    left, right = globals()[law.replace("-", "_")](model.eval(), x, other, cut)
    return float((left - right).abs().max() / left.abs().mean()) if left.shape == right.shape else math.inf
