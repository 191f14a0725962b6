"""Text encoders and decoders, with mixtures of experts and hybrids."""

from benchmarks.architectures.common import DECODER, SEQ2SEQ, TEXT, TOKENS, text_model

_T5 = {"vocab_size": 200, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "use_cache": False}
# This way to run experts is made of torch's own ops, and has no shape that depends on the routing.
_EXPERTS = DECODER | {"num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}

ARCHITECTURES = {
    "BERT": text_model("encoder", "BertModel", TEXT),
    "RoBERTa": text_model("encoder", "RobertaForSequenceClassification", TEXT),
    "DistilBERT": text_model(
        "encoder", "DistilBertModel", vocab_size=200, dim=32, hidden_dim=64, n_layers=1, n_heads=4
    ),
    "ALBERT": text_model("encoder", "AlbertModel", TEXT, embedding_size=16, num_hidden_layers=2),
    "DeBERTa-v2": text_model("encoder", "DebertaV2Model", TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "CLIP-text": text_model("encoder", "CLIPTextModel", TEXT, TOKENS),
    "T5-encoder": text_model("encoder", "T5EncoderModel", _T5),
    "MPNet": text_model("encoder", "MPNetModel", TEXT),
    "ELECTRA": text_model("encoder", "ElectraForTokenClassification", TEXT, embedding_size=16),
    "MobileBERT": text_model(
        "encoder", "MobileBertModel", TEXT, embedding_size=16, intra_bottleneck_size=16, num_feedforward_networks=2
    ),
    "GPT-2": text_model(
        "decoder", "GPT2LMHeadModel", TOKENS, vocab_size=200, n_embd=32, n_layer=1, n_head=4, use_cache=False
    ),
    "Llama": text_model("decoder", "LlamaForCausalLM", DECODER),
    "Qwen3": text_model("decoder", "Qwen3ForCausalLM", DECODER),
    "Gemma-2": text_model("decoder", "Gemma2ForCausalLM", DECODER, sliding_window=4),
    "OPT": text_model("decoder", "OPTForCausalLM", TEXT, ffn_dim=64, word_embed_proj_dim=32, use_cache=False),
    "GPT-NeoX": text_model("decoder", "GPTNeoXForCausalLM", TEXT, use_cache=False),
    "Phi-3": text_model("decoder", "Phi3ForCausalLM", DECODER, TOKENS),
    "BLOOM": text_model("decoder", "BloomForCausalLM", vocab_size=200, hidden_size=32, n_layer=1, use_cache=False),
    "Granite-MoE": text_model(
        "decoder with experts",
        "GraniteMoeForCausalLM",
        _EXPERTS,
        intermediate_size=16,
        num_local_experts=4,
        attention_multiplier=1 / 8,
    ),
    "Qwen3-MoE": text_model(
        "decoder with experts",
        "Qwen3MoeForCausalLM",
        _EXPERTS,
        moe_intermediate_size=16,
        num_experts=4,
        norm_topk_prob=True,
    ),
    "LFM2": text_model(
        "decoder, hybrid",
        "Lfm2ForCausalLM",
        DECODER,
        num_hidden_layers=2,
        layer_types=["conv", "full_attention"],
        block_auto_adjust_ff_dim=False,
    ),
    "Granite-4-H": text_model(
        "decoder, hybrid",
        "GraniteMoeHybridForCausalLM",
        DECODER,
        _MAMBA_2,
        num_hidden_layers=2,
        layer_types=["mamba", "attention"],
        num_local_experts=0,
        shared_intermediate_size=64,
        attention_multiplier=1 / 8,
    ),
    "T5": text_model("encoder-decoder", "T5ForConditionalGeneration", _T5),
    "BART": text_model("encoder-decoder", "BartModel", SEQ2SEQ, max_position_embeddings=40),
}
