"""transformers' DeepSeek-V4 generates on the ops, and then with its own indexer and attention.

The model is tiny and randomly initialised, so its tokens mean nothing. It has one layer of each
type, with the real window, compression rates and head size.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, DeepseekV4Config

import torchattn_ops
from torchattn_ops.integrations import register_transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=400, help="the length of the longer prompt")
parser.add_argument("--new-tokens", type=int, default=12)
parser.add_argument("--heads", type=int, default=8)
parser.add_argument("--topk", type=int, default=32, help="the compressed rows that a query reads")
parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
args = parser.parse_args()
if min(args.tokens, args.new_tokens, args.heads, args.topk) < 1:
    parser.error("every size must be at least 1")

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
layers = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
config = DeepseekV4Config(
    layer_types=layers, num_hidden_layers=3, num_attention_heads=args.heads, index_topk=args.topk,
    vocab_size=1000, hidden_size=128, q_lora_rank=64, o_groups=1, o_lora_rank=64, index_n_heads=16,
    mlp_layer_types=["moe"] * 3, moe_intermediate_size=64, n_routed_experts=4,
    num_experts_per_tok=2, initializer_range=0.1, pad_token_id=0, eos_token_id=None,
)  # fmt: skip

handle = register_transformers()
model = AutoModelForCausalLM.from_config(  # from_pretrained takes the same keywords
    config, attn_implementation="rocmattn", dtype=getattr(torch, args.dtype)
)
model.to(device).eval()
ids = torch.randint(1, config.vocab_size, (2, args.tokens), device=device)
ids[1, : args.tokens // 3] = config.pad_token_id
print(f"a tiny, randomly initialised DeepSeek-V4, {args.dtype} on {device}")

results = []
for name in ("rocmattn", "eager"):
    model.set_attn_implementation(name)
    torchattn_ops.reset_call_counts()
    result = model.generate(
        ids, attention_mask=ids != config.pad_token_id, max_new_tokens=args.new_tokens,
        do_sample=False, output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    results.append(result)
    print(f"{name}: calls {dict(torchattn_ops.call_counts())}")
    for tokens in result.sequences[:, args.tokens :].tolist():
        print(f"    {tokens}")
handle.undo()

ours, eager = results
difference = (ours.logits[0] - eager.logits[0]).abs().max()
print(f"largest difference of the first token's logits {difference:.7f}")
print("the same tokens" if torch.equal(ours.sequences, eager.sequences) else "different tokens")
