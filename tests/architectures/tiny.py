"""Shrinking a default configuration by the names of its settings, until a model builds and runs."""

import copy
import re

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

VOCAB, WIDTH, HEADS = 96, 32, 2
_LAYERS = r"(num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|num_(en|de)coder_layers|num_blocks)"
# The first pattern that matches a whole name gives its value. Windows and chunks are small, so that the
# searched lengths cross them.
_SIZES = {
    r".*vocab_size.*": VOCAB,
    r"(pad|padding)_(token_id|index)": 0,
    r"(bos|eos|sep|cls|decoder_start)_token_id": 2,
    r".*_token_(id|index)": VOCAB + 1,
    r"hidden_size|n_embd|n_embed|d_model|dim|emb_dim|(in|out)put_embedding_size|embedding_(size|dim)": WIDTH,
    r"word_embed_proj_dim|lru_width|attention_hidden_size|cross_attention_hidden_size": WIDTH,
    r"(mamba_|ssm_)?(n_groups|ngroups|num_groups)|n_group|topk_group|o_groups|indexer_kv_heads": 1,
    r"mamba_(n_heads|num_heads)|n_mamba_heads": 4,
    r".*(heads|n_head|n_kv_head)|num_query_groups": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*(head_dim|d_head|dim_head|head_size|headdim|kv_channels|d_kv)": 16,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_inner|n_inner|dff|dim_ff|feed_forward_size|d_ssm).*": 64,
    r".*(_rank|d_state|state_size|per_layer_input|latent_size)": 16,
    r".*(experts_per_tok|experts_per_token|top_k|moe_k|moe_topk|top_k_experts|num_selected_experts)": 2,
    r".*shared_experts?": 1,
    r".*(experts|expert_num)": 4,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r".*_layer_period": 2,
    r".*_layer_offset|n_(input|recurrent)_layers": 1,
    r"n_output_layers": 0,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r".*(sliding_window|window_size|chunk_size|chunk_length|index_topk|local_attention)(_size)?": 8,
    r"(max_position_embeddings|n_positions|max_seq_len|max_target_positions|context_length)": 128,
}
_INDEXED = {
    **{"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"]},
    **{"indexer_n_heads": HEADS, "indexer_kv_heads": 1, "indexer_head_dim": 16},
    **{"indexer_budget": 8, "indexer_compress_ratio": 2},
}
# Without these, the model's own `generate` fails: its cache needs one layer of attention, or in xLSTM
# a width whose half is a multiple of 64.
_FOR_A_CACHE = {
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "moe"]},
    "qwen4_exp": _INDEXED,
    "qwen4_exp_text": _INDEXED,
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
}


def _shrunk(config, layers):
    settings, depth = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type} | _shrunk(value, layers)
        elif re.fullmatch(_LAYERS, name) and isinstance(value, int):
            settings[name] = layers
        elif type(value) is int:
            size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
            settings |= {} if size is None or (value <= 0 and "token" not in name) else {name: size}
        elif isinstance(value, list) and len(value) == depth and all(isinstance(v, str | int) for v in value):
            kinds = list(dict.fromkeys(value))  # every kind of layer that fits, in order
            settings[name] = [kinds[index % len(kinds)] for index in range(layers)]
    decoder = {"is_decoder": True, "attn_layer_indices": [1], "block_types": ["recurrent", "attention"]}
    return settings | {name: value for name, value in decoder.items() if name in vars(config)}


def _variants(kind):
    default = CONFIG_MAPPING[kind]()
    for layers in (2, 4):
        settings = _shrunk(default, layers)
        text = "text_config" if "text_config" in settings else None
        own = settings[text] if text else settings
        plain = {name: value for name, value in own.items() if not isinstance(value, list)}
        unset = {
            name: size
            for name, value in vars(default.get_text_config()).items()
            for pattern, size in reversed(_SIZES.items())
            if value is None and re.fullmatch(pattern, name)
        }
        narrow = {name: 8 for name in own if name == "head_dim"}
        paired = {name: 4 for name in own if name == "num_heads"}
        for each in (own, plain, unset | own, own | narrow, own | paired):
            each = each | _FOR_A_CACHE.get(kind, {})
            yield copy.deepcopy(settings | {text: each} if text else each)


def build(kind):
    """The same model in every process. Raises if no variant runs."""
    model_class, failure = getattr(transformers, CLASSES[kind]), None
    for settings in _variants(kind):
        try:
            config = CONFIG_MAPPING[kind](**settings)
            config = config if isinstance(config, model_class.config_class) else config.get_text_config()
            with torch.device("meta"):
                if (count := sum(p.numel() for p in model_class(config).parameters())) > 3_000_000:
                    raise ValueError(f"it still has {count:,} parameters")
            torch.manual_seed(0)
            model = model_class(config).eval()
            with torch.no_grad():
                for length in (1, 37):
                    if (
                        not model(input_ids=torch.randint(3, VOCAB, (2, length)), use_cache=False)
                        .logits.isfinite()
                        .all()
                    ):
                        raise ValueError("its logits are not finite")
            return model
        except Exception as error:
            failure = failure or error
    raise failure
