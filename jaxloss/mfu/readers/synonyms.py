"""The conventional names of `ModelSpec`'s fields, besides its own."""

_SYNONYMS = {
    "vocab_size": "num_embed n_vocab vocabulary_size",
    "hidden_size": "d_model emb_dim embed_dim embedding_dim model_dim n_embd n_embed dim width embedding_size "
    "emb_size embed_size",
    "num_layers": "n_layers n_layer num_hidden_layers num_decoder_layers num_blocks depth",
    "num_heads": "n_heads n_head num_attention_heads num_query_heads num_q_heads",
    "mlp_dim": "d_ff d_mlp ff_dim ffn_dim intermediate_size intermediate_dim mlp_size mlp_hidden_dim ffn_hidden_size "
    "ffn_hidden_dim dim_feedforward",
    "gated_mlp": "gated use_gated_mlp mlp_gated gated_ffn glu use_glu",
    "num_kv_heads": "n_kv_heads n_kv_head num_key_value_heads kv_heads",
    "head_dim": "d_head head_size dim_head actual_head_size",
    "window": "sliding_window sliding_window_size window_size attention_window",
    "global_num_kv_heads": "num_global_kv_heads",
    "global_head_dim": "global_key_size",
    "global_keys_are_values": "k_eq_v_global",
    "num_experts": "n_experts num_local_experts n_routed_experts num_routed_experts moe_num_experts",
    "num_experts_per_tok": "num_experts_per_token experts_per_token top_k_experts moe_top_k num_active_experts "
    "n_activated_experts num_selected_experts",
    "expert_dim": "moe_mlp_dim moe_intermediate_size expert_mlp_dim expert_hidden_dim",
    "shared_expert_dim": "shared_expert_intermediate_size moe_dense_hidden_dim",
}


def names_of(field: str) -> tuple[str, ...]:
    return field, *_SYNONYMS.get(field, "").split()
