// The gated activations of reference.py, for the end of a matmul.
#pragma once

#include "pallas_kernels/native/simd.h"

namespace pallas_kernels {
namespace {

INLINE Vec activate(Vec gate, Vec up, Activation activation) {
  Vec slope = gate;
  if (activation == Activation::kGelu) {
    slope = gate * (splat(1.5957691216f) + splat(0.0713548163f) * gate * gate);
  } else if (activation == Activation::kClamped) {
    gate = min(splat(7), gate), up = max(splat(-7), min(splat(7), up)) + splat(1);
    slope = gate * splat(1.702f);
  }
  return gate / (splat(1) + exp(min(splat(88), splat(0) - slope))) * up;
}

}  // namespace
}  // namespace pallas_kernels
