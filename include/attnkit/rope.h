// Rotations of a row's channels. Both compute in float32 and round once. x and out are float32, float16 or bfloat16
// of one shape, and out may be x itself.
#pragma once

#include "attnkit/context.h"

namespace attnkit {

/// Which two of the R rotary channels make pair m.
enum class Pairing : uint8_t {
  kAdjacent,  ///< 2m and 2m + 1: DeepSeek, GPT-J, FlashAttention's "interleaved"
  kHalves,    ///< m and m + R / 2: Llama, GPT-NeoX, DeepSeek-V3.2's indexer
};

struct RopeOptions {
  Tensor positions{};  ///< [Q], int32 or int64: each token's row of cos and sin
  Pairing pairing = Pairing::kAdjacent;
  bool leading = false;  ///< the rotary channels are a row's first R, not its last
  bool inverse = false;  ///< turn by the opposite angle
};

/// Rotary position embedding: pair m = (a, b) becomes (a * cos[m] - b * sin[m], b * cos[m] + a * sin[m]), and the
/// other channels are copied. Q stands for the token axes, [T] or [B, S].
///   x         [Q, H, D] or [Q, D]
///   cos, sin  [rows, R / 2] with positions, and otherwise [Q, R / 2]; any float type
/// In positions, and in tables without positions, a token axis of size 1 broadcasts.
CallInfo rope(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& out, const RopeOptions& options = {},
              const Context& context = {});

/// The orthonormal Hadamard transform of the last axis: out[i] = sum of (-1)^popcount(i & j) * x[j] / sqrt(D). It
/// keeps dot products and is its own inverse. x has up to four axes, and D is a power of two up to 1024.
CallInfo hadamard(const Tensor& x, const Tensor& out, const Context& context = {});

}  // namespace attnkit
