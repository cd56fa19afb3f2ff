"""Each finding again in plain torch. Nothing here imports compnets."""

import torch
from safetensors.torch import load_file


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
    def cached(sizes):
        cache, outputs, seen = {}, [], 0
        for piece in x.split(sizes, dim=1):
            seen += piece.shape[1]
            if "past_key_values" in cache:
                cache["attention_mask"] = torch.ones(len(x), seen, dtype=torch.long)
            returned = model(input_ids=piece, use_cache=True, **cache)
            cache = {
                key: returned[key]
                for key in ("past_key_values", "cache_params", "state", "mems")
                if key in returned
            }
            outputs.append(returned.logits)
        return torch.cat(outputs, dim=1)

    whole = logits(model, x)
    return torch.cat([whole, whole]), torch.cat([cached([cut, x.shape[1] - cut]), cached(1)])


def logits(model, x, **more):
    torch.manual_seed(0)
    return model(input_ids=x, use_cache=False, **more).logits


@torch.no_grad()
def gap(model, law, file, cut, training):
    """The largest difference as a share of the logits' size, in float64 if the model runs in it."""
    saved = load_file(file)
    x, other = saved.pop("x"), saved.pop("other")
    model.load_state_dict({name.removeprefix("weights/"): saved[name] for name in saved}, strict=False)
    model.train(training)
    for part in model.modules():  # dropout draws other masks for other shapes
        for name, value in list(vars(part).items()):
            if training and isinstance(value, float) and (name == "p" or "drop" in name):
                setattr(part, name, 0.0)
    model.set_experts_implementation("eager")
    sides = globals()[law.replace("-", "_")]
    try:
        left, right = sides(model.double(), x, other, cut)
    except RuntimeError:
        left, right = sides(model.float(), x, other, cut)
    return float((left - right).abs().max() / left.abs().mean())
