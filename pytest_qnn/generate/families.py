"""The layers and functions that generated graphs are made of, each over its modes and options.

A family is a template of source code. `<a|b>` is a choice, and `[[, option]]` may be left out. In braces, `x` is the
operand, `c` its channels, `w` its last size, `d` its spatial dims, and `dim` one of its dims. `y` and `same` are
second operands, and `tensor:SHAPE`, `mask` and `index` inputs or constants. A template with `nn.` is a layer.
Choices that PyTorch refuses, or that leave the op's domain, are drawn again.
"""

_PADDING_MODE = "[[, padding_mode=<'reflect'|'replicate'|'circular'>]]"
_CONV = "[[, stride=<2|3>]][[, dilation=2]][[, groups=<2|{c}>]][[, bias=False]]"
_WINDOW = "<2|3>[[, stride=<1|2|3>]][[, padding=1]][[, ceil_mode=True]]"
_SIZE = "<1|2|3|4|(<1|2|4>,) * {d}>"
_NORM = "[[, eps=<1e-3|0.1>]]"
_OVER = "{x}, <{dim}|{dim}|(0, -1)|(-1, -2)>[[, keepdim=True]]"

LAYERS = [
    *["nn.Conv{d}d({c}, <{c}|2|8>, <1|2|3|5>[[, padding=<1|2|'same'|'valid'>]]" + _CONV + _PADDING_MODE + ")"] * 3,
    "nn.ConvTranspose{d}d({c}, <{c}|2|8>, <1|2|3|4>[[, padding=1]][[, output_padding=1]]" + _CONV + ")",
    "nn.Linear({w}, <1|{w}|16>[[, bias=False]])",
    "nn.BatchNorm{d}d({c}" + _NORM + "[[, affine=False]][[, track_running_stats=False]])",
    "nn.InstanceNorm{d}d({c}" + _NORM + "[[, affine=True]][[, track_running_stats=True]])",
    "nn.GroupNorm(<1|2|{c}>, {c}" + _NORM + "[[, affine=False]])",
    "nn.LayerNorm(<{w}|{w}|{tail}>" + _NORM + "[[, elementwise_affine=False]][[, bias=False]])",
    "nn.RMSNorm(<{w}|{w}|{tail}>" + _NORM + "[[, elementwise_affine=False]])",
    "nn.LocalResponseNorm(<2|3>[[, alpha=0.5]])",
    "nn.PReLU(<1|{c}>)",
    "nn.MaxPool{d}d(" + _WINDOW + ")",
    "nn.AvgPool{d}d(" + _WINDOW + "[[, count_include_pad=False]])",
    "nn.LPPool{d}d(2, <2|3>)",
    "nn.Adaptive<Avg|Max>Pool{d}d(" + _SIZE + ")",
    "nn.<Reflection|Replication|Circular|Zero>Pad{d}d(<1|2|(1, 0) * {d}|(0, 2) * {d}>)",
    "nn.Pixel<Shuffle|Unshuffle>(2)",
    "nn.ChannelShuffle(2)",
    "nn.Unfold(<2|3>[[, stride=<2|3>]][[, padding=1]][[, dilation=2]])",
    "nn.<ReLU6|Hardswish|Hardsigmoid|SiLU|Mish|SELU|Softsign|Tanhshrink|LogSigmoid|Tanh|Sigmoid|ReLU>()",
    "nn.<ELU|CELU|LeakyReLU|Softplus|Softshrink>(<0.3|2.0>)",
    "nn.<Softmax|LogSoftmax|Softmin|GLU>({dim})",
]
FUNCTIONS = [
    "F.<relu|relu6|gelu|silu|hardswish|tanh|sigmoid>({x})",
    "F.gelu({x}, approximate='tanh')",
    "torch.<abs|neg|exp|sin|cos|atan|square|expm1|sinh|cosh|asinh>({x})",
    "torch.<log|log2|log10|log1p|sqrt|rsqrt|reciprocal>({x})",
    "torch.clamp({x}<, min=-0.5|, max=0.7|, -1, 0.5|, 0.5, 4>)",
    "torch.pow(<{x}, 2|{x}, 3|{x}, 0.5|{x}, -1|2.0, {x}>)",
    *["torch.<add|sub>({x}, {y}[[, alpha=<2|-0.5>]])", "torch.<mul|div|maximum|minimum>({x}, {y})"] * 2,
    "<{x} * <0.3|-2|100>|{x} + <1|-7.5>|<1|0.5> - {x}|{x} / <3|-0.1>|3 / {x}>",
    "{x} * {mask}",
    "torch.where({mask}, {x}, <{y}|0.0|-3.0>)",
    "{x}.masked_fill({mask}, <0.0|-4.0|9.0>)",
    "torch.<sum|mean|amax|amin|var|std|logsumexp>(" + _OVER + ")",
    "torch.<sum|mean|max|min>({x})",
    "torch.<max|min>({x}, {dim}[[, keepdim=True]]).values",
    "torch.<argmax|argmin>({x}[[, dim={dim}]][[, keepdim=True]])",
    "torch.linalg.vector_norm({x}[[, ord=<1|3>]][[, dim={dim}]][[, keepdim=True]])",
    "F.normalize({x}[[, p=1]][[, dim={dim}]])",
    "torch.cumsum({x}, {dim})",
    "torch.<topk({x}, 2|sort({x}>[[, dim={dim}]])<.values|.indices>",
    "F.<max|avg>_pool{d}d({x}, " + _WINDOW + ")",
    "F.pad({x}, <(1, 2)|(0, 1, 2, 0)|(1, 1) * {d}|(0, 0, 0, 0, 1, 1)|(-1, 1)>[[, value=<0.5|6.0>]])",
    "F.interpolate({x}, <scale_factor=<2|3|0.5|1.7>|size=<3|7|12>>[[, mode=<'nearest-exact'|'area'>]])",
    "F.interpolate({x}, <scale_factor=<2|0.5|1.7>|size=<1|3|7|12>>, mode=<'linear'|'bilinear'|'bicubic'|'trilinear'>"
    "[[, align_corners=True]][[, antialias=True]])",
    "F.grid_sample({x}, {tensor:(n, 3, 5, 2)}.tanh(), align_corners=<True|False>"
    "[[, padding_mode=<'border'|'reflection'>]])",
    "F.scaled_dot_product_attention({x}, {tensor:shape}, {tensor:shape}[[, is_causal=True]][[, scale=0.3]])",
    "F.linear({x}, {tensor:(3, w)}[[, {tensor:(3,)}]])",
    "torch.matmul({x}, <{tensor:(w, 3)}|{tensor:(w,)}|{tensor:(*shape[:-2], w, 2)}|{x}.transpose(-1, -2)>)",
    "torch.addmm({tensor:(3,)}, {x}, {tensor:(w, 3)}[[, beta=2]][[, alpha=0.5]])",
    *["torch.<cat|cat|stack>([<{x}, {same}|{same}, {x}|{x}, {x}|{x}, {same}, {same}>], {dim})"] * 2,
    "{x}.<transpose({dim}, {dim})|movedim({dim}, {dim})|t()|flip({dim})|roll(<1|-2>, {dim})|roll(3)>",
    "{x}.<flatten(1)|flatten(-2)|reshape(-1, {w})|unsqueeze({dim})|squeeze()|unflatten({dim}, (2, -1))>",
    "{x}<[..., 1:]|[..., ::2]|[:, 1]|[0]|[:, :-1]|[..., -1]|[:, 1::2]|[..., 1:3, :]>",
    "{x}.<chunk(<2|3>, {dim})|split(<1|2>, {dim})|unbind({dim})>[<0|-1>]",
    "{x}.<repeat(<(2,) * {rank}|(1,) * {rank} + (2,)|(1,) * ({rank} - 1) + (3,)>)|repeat_interleave(2, {dim})|tile(2)>",
    "{x}.unsqueeze(1).expand(-1, 2, *[-1] * ({rank} - 1))",
    "torch.<triu|tril>({x}[[, <1|-1>]])",
    "torch.diagonal({x}[[, offset=<1|-1>]], dim1=-2, dim2=-1)",
    "<{x}.index_select({dim}, {index:(3,)})|{x}[:, {index:(3,)}]|{x}[..., {index:(2, 3)}]|{x}[{index:(3,)} - 2]>",
    "{x}.gather({dim}, {index:shape})",
    "{x}.<scatter_add({dim}, {index:shape}, {same})|scatter({dim}, {index:(1,) * rank}, 0.5)>",
    "{x}.slice_scatter({tensor:(*shape[:-1], 2)}, -1, <0, 2|1, 3|0, 4, 2>)",
    "{x}.<to(torch.bool)|to(torch.int32)>",
]
FAMILIES = LAYERS + FUNCTIONS
# What real models have before another op.
COMMON_STARTS = [
    "nn.Conv{d}d({c}, <{c}|8>, <1|3, padding=1>)",
    "nn.Linear({w}, {w})",
    "nn.<MaxPool|AvgPool>{d}d(2, 2)",
    "F.relu({x})",
]
SHAPES = [
    *[(1, 4, 8, 8), (2, 4, 6, 10), (1, 3, 7, 9), (1, 8, 4, 4)] * 2,
    *[(1, 4, 12), (2, 6, 8), (4, 8), (2, 40), (24,), (1, 2, 4, 6, 6), (2, 4, 4, 4, 4), (2, 4, 1, 6)],
]
