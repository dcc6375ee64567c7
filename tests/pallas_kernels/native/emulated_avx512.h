// Included before kernels.cc, this compiles the AVX-512 path for a CPU that has only AVX2: the compiler splits its
// 512-bit vectors, and SIMDe (Debian's libsimde-dev) stands in for its intrinsics.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512.h>

#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_test_epi32_mask simde_mm512_test_epi32_mask
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_broadcast_i64x4 simde_mm512_broadcast_i64x4
#define _mm512_cvtph_ps widen_in_halves

// Debian 12's SIMDe lacks this one.
static inline simde__m512 widen_in_halves(__m256i halves) {
  simde__m512 floats;
  for (int i = 0; i < 16; ++i) floats[i] = _cvtsh_ss(__v16hu(halves)[i]);
  return floats;
}

#define __AVX512F__ 1
