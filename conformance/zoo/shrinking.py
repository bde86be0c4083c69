"""Makes a stock configuration small and free of random draws, while it keeps each kind of layer."""

import dataclasses
import re

import transformers

VOCABULARY, IMAGE_SIZE = 256, 64
_DEPTHS = (
    r"(n|num)_layers?|num_blocks|depth|num_self_attends_per_block|num_layers_per_stack|n_(input|output|recurrent)_layers"
    r"|\w*(num_hidden|(en|de)coder)_layers"
)
# The largest value that a setting keeps, by the pattern of its name. The first match counts.
_COUNTS = {
    r"(src_|tgt_|decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"\w*(entity|shape|pronunciation|char|group)_vocab(_size)?|ngram_vocab_size_base": VOCABULARY,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|num_kv_shared_layers": 2,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|moe_layer_end_index": 1,
    r"attn_layer_period": 2,
    r"attn_layer_offset": 1,
    r"depths|stage_num_blocks|stage_numb_of_layers|num_block_repeats|block_sizes": 1,
    r"sliding_window|attention_window|(mamba_)?chunk_size": 8,
}
_WIDTHS = {
    r"\w*(key_value_heads|kv_heads|key_heads)": 2,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"\w*heads|n_head": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r"\w*head_?dim|d_head|d_kv|dim_head|kv_channels|mamba_d_head|attention_head_size|\w*(state_size|d_state|_rank)": 16,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size)|d_ff|dff|d_inner|dim_ff|hidden_dim|mlp_dim|mamba_d_ssm": 128,
    r"\w*(hidden_size\w*|embed_dim|emb_dim|embedding_(size|dim))|d_model|n_embd|dim|d_latents|lru_width|conv_dim": 64,
    r"image_size": IMAGE_SIZE,
}
_NARROW = _COUNTS | _WIDTHS
_FILLED = dict(_NARROW)
# What some configurations leave unset, though their models need it.
_REQUIRED = {
    "vocab_size": VOCABULARY, "pad_token_id": 1, "head_dim": 16, "num_key_value_heads": 2, "n_routed_experts": 4,
    "num_experts_per_tok": 2, "n_shared_experts": 1,
}  # fmt: skip
# Where the rules above give a model that does not run, or that lacks one of its kinds of layer.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 16},
    "efficientnet": {"initializer_range": 0.5, "width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"intermediate_size": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8, "num_key_value_heads": 4},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
}
_RANDOM = r"\w*(drop(out)?(_\w+)?|jitter\w*|mask_(time|feature)_prob)"
_MOST_KINDS = 4


def _capped(value, most):
    if isinstance(value, list | tuple):
        return [_capped(item, most) for item in value]
    return min(value, most) if type(value) is int else value


def _fewer_layers(settings):
    """The first layer of each kind, as the lists that have an entry for each layer tell them apart."""
    changes = {}
    for name, depth in settings.items():
        if re.fullmatch(_DEPTHS, name) and type(depth) is int:
            lists = {key: x for key, x in settings.items() if isinstance(x, list) and len(x) == depth > 2}
            lists = {key: x for key, x in lists.items() if re.search("layer|type|pattern|_list", key)}
            kinds = [repr([values[layer] for values in lists.values()]) for layer in range(depth)]
            kept = sorted({kinds.index(kind) for kind in kinds})[:_MOST_KINDS]
            kept = kept if len(kept) > 1 else range(min(depth, 2))
            changes |= {name: len(kept)} | {key: [values[layer] for layer in kept] for key, values in lists.items()}
    return changes


def _changes(config, caps):
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    settings = {name: vars(config).get(config.attribute_map.get(name, name)) for name in defaults}
    changes = {}
    for name, value in settings.items():
        most = next((most for pattern, most in caps.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk(value, caps)
        elif re.fullmatch(_RANDOM, name) and type(value) is float:
            changes[name] = 0.0
        elif re.search(r"token_(id|index)$", name) and type(value) is int and value >= VOCABULARY:
            changes[name] = VOCABULARY - 1 - value % 32
        elif most and (defaults[name] is not None or "expert" in name):  # The configuration derives the others.
            changes[name] = _capped(value, most)
    return changes | _fewer_layers(settings)


def _shrunk(config, caps):
    changes = _changes(config, caps)
    if caps is _FILLED:
        unset = {name: value for name, value in _REQUIRED.items() if vars(config).get(name, value) is None}
        changes |= unset | {"use_cache": False, "decoder_start_token_id": 0}
    return type(config)(**changes | _SPECIAL.get(config.model_type, {}))


def small_configurations(model_type):
    """Functions that make one, from the smallest on. Not every architecture accepts each."""
    ungrouped = {pattern: 4 if "kv_heads" in pattern else most for pattern, most in _NARROW.items()}
    for caps in (_NARROW, _FILLED, ungrouped, _COUNTS | {"image_size": IMAGE_SIZE}, _COUNTS):
        yield lambda caps=caps: _shrunk(transformers.AutoConfig.for_model(model_type), caps)
