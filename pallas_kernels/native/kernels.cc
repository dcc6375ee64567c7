// Every kernel. setup.py compiles this file once per instruction set, with ISA defined as that set's name.

#include "pallas_kernels/attention/cpu.h"
#include "pallas_kernels/bidirectional/cpu.h"
#include "pallas_kernels/low_rank/cpu.h"
#include "pallas_kernels/matmul/cpu.h"
#include "pallas_kernels/moe/cpu.h"
#include "pallas_kernels/native/ceilings.h"
#include "pallas_kernels/norm/cpu.h"
#include "pallas_kernels/pooling/cpu.h"
#include "pallas_kernels/quantized/cpu.h"
#include "pallas_kernels/rotary/cpu.h"
#include "pallas_kernels/sampling/cpu.h"

namespace pallas_kernels {

const Kernels ISA = {
    matmul, quantized_matmul, matmul_per_head, route, route_by_group, apply_experts, add_low_rank, rms_norm,
    rotate_and_store, rotate_and_store_latent, attention, sample, logsumexp, layer_norm, pointwise,
    bidirectional_attention, pool, read_memory, multiply_in_registers,
};

}  // namespace pallas_kernels
