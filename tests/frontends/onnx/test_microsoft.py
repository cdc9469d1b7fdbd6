"""The operators that onnxruntime's optimizer leaves in transformers, against onnxruntime."""

import numpy as np
import pytest

from tests.support.onnx_files import assert_like_runtime, saved

INPUTS = (
    "float[2, 3, 32] x, float[2, 3, 32] other, float[2, 3, 16] narrow, int32[2, 3] ids, int32[2, 3] mask, "
    "int32[2] ends, float[2, 2, 3, 3] scores, float[2, 2, 2, 16] past, float[2, 2, 2, 2, 16] pasts"
)
ANGLES = np.arange(8)[:, None] * 0.6 ** np.arange(8)
CODES = np.random.default_rng(0).integers(0, 256, (32, 96)).astype(np.uint8)
WEIGHTS = {
    "gain": (32,),
    "shift": (32,),
    "bias": (32,),
    "qkv": np.random.default_rng(1).normal(0, 0.2, (32, 96)),
    "qkv_bias": (96,),
    "square": (32, 32),
    "words": (4, 32),
    "places": (5, 32),
    "cos": np.cos(ANGLES),
    "sin": np.sin(ANGLES),
    "positions": [[0, 1, 2], [3, 4, 7]],
    "last": np.int32([2, 2]),
    "three": np.int32(3),
    "packed": CODES[:5, :16].reshape(5, 2, 8),
    "block_scales": np.linspace(0.1, 1, 10),
    "block_zeros": CODES[0, :5],
    "table": CODES[:4, :16],
    "table_scales": np.linspace(0.1, 1, 8).reshape(4, 2),
}
NODES = [
    "y = Gelu (x)",
    "y = BiasGelu (x, bias)",
    "y = FastGelu (x, bias)",
    "y = QuickGelu <alpha = 1.5> (x)",
    "y = SkipLayerNormalization (x, other, gain, shift, bias)",
    'y, "", "", z = SkipLayerNormalization <epsilon = 0.1> (x, other, gain)',
    'y, "", "", z = SkipSimplifiedLayerNormalization (x, other, gain, bias)',
    "y, z = EmbedLayerNormalization (ids, mask, words, places, words, gain, shift, mask)",
    'y, z = EmbedLayerNormalization (ids, "", words, places, "", gain, shift, mask, ids)',
    "y = FusedMatMul <alpha = 0.25, transB = 1> (x, other)",
    "y = FusedMatMul <transA = 1> (x, narrow)",
    'y = FusedGemm <activation = "LeakyRelu", activation_alpha = 0.2> (words, square, bias)',
    "y = Attention <num_heads = 2> (x, qkv, qkv_bias, mask)",
    'y = Attention <num_heads = 2, scale = 0.1> (x, qkv, qkv_bias, ends, "", scores)',
    "y = Attention <num_heads = 2, qkv_hidden_sizes = [16, 16, 64]> (x, qkv, qkv_bias)",
    'y, z = Attention <num_heads = 2, unidirectional = 1> (x, qkv, qkv_bias, "", pasts)',
    "y = MultiHeadAttention <num_heads = 2> (x, other, other, qkv_bias, mask, scores)",
    "y = MultiHeadAttention <num_heads = 2> (x, past, past)",
    'y, z, v = MultiHeadAttention <num_heads = 2, unidirectional = 1> (x, other, x, "", "", "", past, past)',
    "y = RotaryEmbedding (x, positions, cos, sin)",
    "y = RotaryEmbedding <interleaved = 1> (x, positions, cos, sin)",
    'y, z, v = GroupQueryAttention <num_heads = 2, kv_num_heads = 1> (x, narrow, narrow, "", "", last, three)',
    "y, z, v = GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1, local_window_size = 2,"
    ' softcap = 2.0> (x, narrow, narrow, "", "", last, three, cos, sin)',
    "y = MatMulNBits <K = 32, N = 5, bits = 4, block_size = 16> (x, packed, block_scales)",
    "y = MatMulNBits <K = 32, N = 5, bits = 4, block_size = 16> (x, packed, block_scales, block_zeros)",
    "y = GatherBlockQuantized <block_size = 16> (table, ids, table_scales)",
]


@pytest.mark.parametrize("node", NODES)
def test_a_fused_operator(node, tmp_path):
    results, call = node.split(" = ", 1)
    second = (", int32[] z" if "Embed" in call else ", float[] z") * ("z" in results)
    text = f"({INPUTS}) => (float[] y{second}) {{ {results} = com.microsoft.{call} }}"
    assert_like_runtime(saved(tmp_path, text, **WEIGHTS), mask=[[1, 1, 0], [1, 1, 1]], ends=[2, 3])


@pytest.mark.parametrize("last", [2, 5])
def test_grouped_attention_writes_a_token_into_its_cache(last, tmp_path):
    text = """(float[1, 1, 64] x, float[1, 1, 6, 16] k, float[1, 1, 6, 16] v, int32[1] last) => (float[] y) {
        y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
            (x, "", "", k, v, last, six, cos, sin)
    }"""
    assert_like_runtime(saved(tmp_path, text, six=np.int32(6), cos=np.cos(ANGLES), sin=np.sin(ANGLES)), last=[last])
