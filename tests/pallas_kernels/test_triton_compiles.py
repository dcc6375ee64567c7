"""The Triton kernels at production shapes, compiled for GPUs that are not here."""

import functools
import importlib.util
import re

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import RaggedBatch, Unavailable, load
from pallas_kernels.backends.triton import build
from pallas_kernels.low_rank.reference import Bank, group_tokens
from pallas_kernels.quantized.form import Scheme
from pallas_kernels.triton_support.target import Target, Update, Write
from pallas_kernels.tuned import read
from tests.pallas_kernels.triton_interpreter import H100

triton = pytest.importorskip("triton")
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


@pytest.fixture
def launch(monkeypatch, tmp_path):
    if importlib.util.find_spec("jax_cuda13_plugin") is None and importlib.util.find_spec("jax_cuda12_plugin") is None:
        pytest.skip("jax-triton does not import without JAX's CUDA plugin: pip install --no-deps jax-cuda13-plugin")
    module = pytest.importorskip("pallas_kernels.triton_support.launch")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))  # importing jax-triton 0.3.1 empties it
    return module


def llama_step(kernels, tokens, dtype=jnp.bfloat16, head_dim=128, cache_dtype=None):
    """Traces two steps of two layers of Llama-3.1-8B, nested as the engine nests them."""
    hidden, heads, kv_heads, inner, vocabulary, sequences = 4096, 32, 8, 14336, 128256, min(tokens, 512)
    shapes = {
        "qkv": (2, (heads + 2 * kv_heads) * head_dim, hidden),
        "out": (2, hidden, heads * head_dim),
        "gated": (2, 2 * inner, hidden),
        "down": (2, hidden, inner),
        "head": (1, vocabulary, hidden),
    }

    def step(cache, weights, x, batch):
        rows, norm = batch.query_starts[-1], jnp.ones((2, hidden))
        plan = kernels.plan_attention(batch, tokens=tokens, heads=heads, cache_shape=cache.shape)

        def block(carry, layer):
            x, residual, cache = carry
            x, residual = kernels.rms_norm(x, residual, norm, layer, rows, eps=1e-5)
            qkv = kernels.matmul(x, weights["qkv"], layer, rows, features=shapes["qkv"][1])
            x, cache = kernels.rotate_and_store(
                qkv, jnp.ones((tokens, head_dim)), cache, layer, jnp.arange(tokens), rows
            )
            x = kernels.attention(x, cache, layer, plan, scale=head_dim**-0.5).reshape(tokens, -1)
            x = kernels.matmul(x, weights["out"], layer, rows, features=hidden)
            x = kernels.matmul(x, weights["gated"], layer, rows, features=inner, gated=True)
            return (kernels.matmul(x, weights["down"], layer, rows, features=hidden), residual, cache), None

        x, _, cache = jax.lax.fori_loop(0, 2, lambda _, c: jax.lax.scan(block, c, jnp.arange(2))[0], (x, x, cache))
        logits = kernels.matmul(x[:sequences], weights["head"], 0, rows, features=vocabulary, out_dtype=jnp.float32)
        ones, keys = jnp.ones(sequences), jnp.zeros((sequences, 2), jnp.uint32)
        sampled = kernels.sample(logits, rows, ones, batch.kv_lengths, ones, ones, keys)
        return cache, sampled, kernels.logsumexp(logits, rows)

    floats = functools.partial(jax.ShapeDtypeStruct, dtype=dtype)
    integers = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
    batch = RaggedBatch(integers((sequences + 1,)), integers((sequences,)), integers((sequences, 1024)))
    cache = floats((2, 20000, kv_heads, 2, kernels.page_size, head_dim), dtype=cache_dtype or dtype)
    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], ("tensor",)), jax.P()
    sharded = jax.shard_map(step, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return jax.jit(sharded).trace(cache, {k: floats(v) for k, v in shapes.items()}, floats((tokens, hidden)), batch)


def deepseek_step(kernels, tokens, dtype=jnp.bfloat16, heads=128):
    """Traces the ops that DeepSeek-V3 adds."""

    def step():
        def zeros(*shape):
            return jnp.zeros(shape, dtype)

        numbers, cache = jnp.zeros(tokens, jnp.int32), zeros(2, 20000, 1, 1, kernels.page_size, 576)
        batch = RaggedBatch(numbers[:9], numbers[:8], jnp.zeros((8, 1280), jnp.int32))
        plan = kernels.plan_attention(batch, tokens=tokens, heads=heads, cache_shape=cache.shape)
        x = kernels.matmul_per_head(zeros(tokens, heads, 128), zeros(2, heads, 512, 128), 0, 1, features=512)
        arrays = zeros(tokens, heads + 1, 64), zeros(tokens, 512), jnp.ones((tokens, 64))
        turned, cache = kernels.rotate_and_store_latent(*arrays, cache, 0, numbers, 1, norms=jnp.ones((2, 512)))
        x = kernels.attention(jnp.concatenate([x, turned], 2), cache, 0, plan, scale=0.1, latent_size=512)
        x = kernels.matmul_per_head(x, zeros(2, heads, 128, 512), 0, 1, features=128)
        logits, biases = jnp.ones((tokens, 256)), jnp.ones((2, 256))
        return x, kernels.route_by_group(logits, biases, 0, 1, top_k=8, groups=8, top_groups=4, scale=2.5)

    return jax.jit(step).trace()


def quantized_step(kernels, tokens, scheme, dtype=jnp.bfloat16):
    """Traces the MLP of Llama-3.1-8B and the experts of Qwen3-30B-A3B."""

    def stack(*shape):
        one = kernels.quantized.packed_like(shape[-2:], scheme)
        return jax.tree.map(lambda part: jnp.zeros((2, *shape[:-2], *part.shape), part.dtype), one)

    def step():
        ops, choices = kernels.quantized, jnp.zeros((tokens, 8), jnp.int32)
        x = ops.matmul(jnp.zeros((tokens, 4096), dtype), stack(28672, 4096), 0, 1, features=14336, gated=True)
        x = ops.matmul(x, stack(4096, 14336), 0, 1, features=4096, bias=jnp.ones((2, 4096)))[:, :2048]
        experts = stack(128, 1536, 2048), stack(128, 2048, 768)
        return ops.apply_experts(x, choices, jnp.ones((tokens, 8)), *experts, 0, 1, intermediate=768)

    return jax.jit(step).trace()


def low_rank_step(kernels, tokens, rank=16, dtype=jnp.bfloat16):
    """Traces eight adapters' terms for Llama-3.1-8B."""

    def add(inputs, widths, activation=""):
        down, up = jnp.zeros((2, 8, len(widths), rank, inputs), dtype), jnp.zeros((2, 8, rank, sum(widths)), dtype)
        bank, groups = Bank(down, up, jnp.zeros(down.shape[:3], jnp.int32)), group_tokens(jnp.arange(tokens), 1, 8)
        y, x = jnp.zeros((tokens, sum(widths))), jnp.zeros((tokens, inputs), dtype)
        return kernels.add_low_rank(y, x, bank, 0, groups, 1, widths=widths, activation=activation)

    return jax.jit(
        lambda: (add(4096, (4096, 1024, 1024)), add(4096, (14336,) * 2, "silu"), add(14336, (4096,)))
    ).trace()


def launches_of(capability, tuned, token_counts, copy_engine=True, step=llama_step, **settings):
    """Every distinct kernel that the steps use."""
    found = {}

    def note(call, _):
        found[call.kernel, call.warps, call.stages, str(call.constants)] = call
        made = [a for a in call.arguments if isinstance(a, Update | Write)]
        return [a.array if isinstance(a, Update) else jnp.zeros(a.shape, a.dtype) for a in made]

    for tokens in token_counts:
        step(build(Target(capability, 132, copy_engine and capability >= 90, note, tuned)), tokens, **settings)
    return list(found.values())


def compile_all(launch, calls, capability):
    for call in calls:
        target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        kernel = triton.compile(launch.source(call), target, launch.options(call.warps, call.stages))
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], call.constants
        assert not kernel.metadata.global_scratch_size
        yield call, kernel.asm["ptx"]


def test_a_compiled_kernel_is_read_back_from_disk_and_a_damaged_file_is_replaced(launch, monkeypatch):
    compiler, kernels = launch.compiler, build(Target(90, 132, False, launch.run))

    def lower():
        compiler.start.cache_clear()
        launch._through_jax_triton.cache_clear()
        x = jnp.ones((1, 64))
        norm = jax.jit(functools.partial(kernels.rms_norm, eps=1e-5)).trace(x, x, x, 0, 1)
        return norm.lower(lowering_platforms=("cuda",)).as_text()

    compiled = lower()
    (path,) = compiler.cache_folder().iterdir()
    path.write_text("[")
    assert lower() == compiled
    monkeypatch.setattr(compiler, "_parse", None)
    assert lower() == compiled


@pytest.mark.slow
def test_a_step_lowers_to_calls_that_a_cuda_graph_can_hold(launch):
    kernels = build(Target(90, 132, launch.PASSES_DESCRIPTORS, launch.run, read(H100)))
    text = llama_step(kernels, 512).lower(lowering_platforms=("cuda",)).as_text()
    calls = [line for line in text.splitlines() if "@triton_kernel_call_ffi" in line]
    assert len(calls) == 16
    assert sum("output_operand_alias" in line and "2x20000x8x2" in line.split("->")[-1] for line in calls) == 1


def test_float16_runs_one_matrix_instruction_over_the_same_steps_at_every_row_count():
    calls = launches_of(90, read(H100), [16, 32, 512], dtype=jnp.float16)
    tiles = [call.constants for call in calls if "DEPTH" in call.constants]
    assert {(t["ROWS"] >= 64, t["DEPTH"], t["TRANSPOSED"]) for t in tiles} == {(True, 64, False)}


@pytest.mark.parametrize(
    ("capability", "rank", "dtype"),
    [
        (90, 16, jnp.bfloat16),
        pytest.param(80, 8, jnp.float32, marks=pytest.mark.slow),
        pytest.param(86, 256, jnp.float16, marks=pytest.mark.slow),
    ],
)
def test_the_low_rank_kernels_compile_once_for_every_bucket(launch, capability, rank, dtype):
    calls = launches_of(capability, {}, [16, 512, 8192], step=low_rank_step, rank=rank, dtype=dtype)
    assert len(list(compile_all(launch, calls, capability))) == 6


def test_all_buckets_together_need_few_compilations():
    assert len(launches_of(90, read(H100), [2**n for n in range(4, 14)])) <= 45


@pytest.mark.slow
def test_the_tuned_kernels_fit_an_h100_and_use_its_copy_engine_and_matrix_units(launch):
    calls = launches_of(90, read(H100), [2**n for n in range(4, 14)])
    for call, ptx in compile_all(launch, calls, 90):
        if call.constants.get("ROWS", 0) >= 128:
            assert "wgmma" in ptx
            assert "cp.async.bulk.tensor" in ptx


@pytest.mark.slow
def test_the_tuned_kernels_fit_an_h100_where_jax_cannot_use_its_copy_engine(launch):
    calls = launches_of(90, read(H100), [2**n for n in range(4, 14)], copy_engine=False)
    for _, ptx in compile_all(launch, [call for call in calls if "ROWS" in call.constants], 90):
        assert "cp.async.bulk" not in ptx


@pytest.mark.slow
@pytest.mark.parametrize("capability", [86, 90])
@pytest.mark.parametrize(("dtype", "head_dim"), [(jnp.float16, 256), (jnp.bfloat16, 128), (jnp.float32, 128)])
def test_the_default_tiles_fit_and_float32_is_not_rounded(launch, capability, dtype, head_dim):
    calls = launches_of(capability, {}, [16, 8192], dtype=dtype, head_dim=head_dim)
    for _, ptx in compile_all(launch, [call for call in calls if "ROWS" in call.constants], capability):
        assert ("mma" in ptx.replace("_mma", "")) == (dtype != jnp.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "heads"),
    [(90, jnp.bfloat16, 128), (90, jnp.float16, 16), (86, jnp.bfloat16, 128), (90, jnp.float32, 128)],
)
def test_deepseeks_kernels_fit(launch, capability, dtype, heads):
    calls = launches_of(capability, read(H100), [16, 8192], step=deepseek_step, dtype=dtype, heads=heads)
    assert len(calls) == 7  # two products, the store, narrow and wide attention, the merge, and routing
    for call, ptx in compile_all(launch, calls, capability):
        assert ("mma" in ptx.replace("_mma", "")) == (
            dtype != jnp.float32 and bool({"ROWS", "TILE"} & {*call.constants})
        )


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_without_a_gpu_the_error_says_what_to_install():
    with pytest.raises(Unavailable, match=r'pip install "\.\[cuda\]"'):
        load("triton")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "scheme", "dtype", "operands"),
    [
        (90, Scheme("int8", 32), jnp.bfloat16, "bf16"),
        (90, Scheme("int4", 32), jnp.bfloat16, "bf16"),
        (90, Scheme("int4", 128, zeros=True), jnp.float16, "f16"),
        (90, Scheme("fp8", 0, scales="float32"), jnp.bfloat16, "e4m3"),
        (90, Scheme("fp8", 128, scales="float32"), jnp.bfloat16, "e4m3"),
        (90, Scheme("int4", 32), jnp.float32, None),
        (86, Scheme("int4", 128, zeros=True), jnp.bfloat16, "bf16"),
        (80, Scheme("fp8", 128, scales="float32"), jnp.bfloat16, "bf16"),
    ],
)
def test_the_quantized_kernels_fit_and_use_the_matrix_units(launch, capability, scheme, dtype, operands):
    calls = launches_of(capability, {}, [16, 8192], step=quantized_step, scheme=scheme, dtype=dtype)
    for call, ptx in compile_all(launch, calls, capability):
        found = set(re.findall(r"\b(wgmma|mma)\.(?:mma_async\.)?sync\S*\.f32\.(\w+)\.\2\b", ptx))
        expected = {("wgmma" if capability == 90 else "mma", operands)}
        assert found == (expected if operands and "DEPTH" in call.constants else set())


@pytest.mark.slow
def test_a_quantized_step_lowers(launch):
    kernels = build(Target(90, 132, launch.PASSES_DESCRIPTORS, launch.run))
    text = quantized_step(kernels, 16, Scheme("fp8", 128)).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@triton_kernel_call_ffi") == 10  # four products, each with its rounding; the sort; the sum


@pytest.mark.slow
def test_the_kernels_for_an_8_bit_cache_fit_an_h100_and_convert_natively(launch):
    calls = launches_of(90, read(H100), [16, 4096], cache_dtype=jnp.float8_e4m3fn)
    calls = [call for call in calls if "KV_HEADS" in call.constants]
    assert len(calls) >= 3
    for _, ptx in compile_all(launch, calls, 90):
        assert "e4m3x2" in ptx
