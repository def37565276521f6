// The operators on either side of multi-head latent attention. With them a layer's attention is three calls:
// mla_preprocess, mla_attention and mla_project_values.
//
// T tokens have E hidden channels and H heads. The query's latent has Rq channels and the key's L. A head has Dn plain
// and Dr rotary channels, and Dv value channels. T is at most 2^24, H 4096, Dr 1024, and every other width 16384.
// F is the activations' type: float16, bfloat16, or on the CPU float32.
#pragma once

#include "attnkit/cache.h"
#include "attnkit/context.h"
#include "attnkit/rope.h"

namespace attnkit {

/// How a matrix of N rows, one per output, and K columns is stored. A matrix per head has a leading axis H.
enum class WeightLayout : uint8_t {
  kPlain,  ///< [N, K], with any strides
  kNZ,     ///< [ceil(K / C), N, C]: strips of C columns, C a power of two
  kTiled,  ///< [N, K], contiguous, in the order that pack_projection gives: the CPU's fastest. N % 16 = K % 4 = 0
};

/// A linear map, read in place. A bare Tensor converts to a plain one. Its result is rounded to F:
///
///   F weights        sum_k F(x[k]) * weight[n, k] + bias[n]
///   float8 weights   the same, with weight[n, k] * scale[n / 128, k / 128], a product that may be rounded to F
///   int8 weights     (sum_k a[k] * weight[n, k]) * scale[n] * s + bias[n], with an exact sum
///
/// For int8, a = i8(x / s) with s = max |x| / 127 for each token, where i8(v) = rint(clamp(float16(v), -128, 127)).
/// If MlaWeights fixes the input's scale, a = i8(x / input scale + input offset) and s = 1: `scale` then includes the
/// input's, and an int32 `bias` cancels the offset.
struct Projection {
  Tensor weight;
  WeightLayout layout = WeightLayout::kPlain;
  /// int8: [N], float32, or int64 with the float32's bits in its low half.
  /// float8: float32 [ceil(N / 128), ceil(K / 128)], or [N, ceil(K / 128)].
  Tensor scale;
  Tensor bias;  ///< [N], floats. Beside int8 weights it may be int32, and then joins the sum before the scales.

  Projection() = default;
  Projection(const Tensor& plain) : weight(plain) {}  // NOLINT(google-explicit-constructor)
};

/// One layer's weights. A Hugging Face checkpoint's tensors, named on the right, fit as they are.
struct MlaWeights {
  Projection kv_down{};  ///< [L + Dr, E]                                     kv_a_proj_with_mqa
  Projection q_down{};   ///< [Rq, E]; left out if there is no query latent   q_a_proj
  Projection q_up{};     ///< [H * (Dn + Dr), Rq or E]                        q_b_proj or q_proj
  Projection k_up{};     ///< F [H, Dn, L]                                    each head's first rows of kv_b_proj
  Projection v_up{};     ///< F [H, Dv, L]; mla_preprocess does not need it   the other rows

  Tensor input_norm{};       ///< [E]; the input is normalised only if this is given
  Tensor input_norm_bias{};  ///< [E]
  Tensor q_norm{};           ///< [Rq]                                        q_a_layernorm
  Tensor q_norm_bias{};      ///< [Rq]
  Tensor kv_norm{};          ///< [L]                                         kv_a_layernorm
  float input_epsilon = 1e-6F;
  float latent_epsilon = 1e-6F;

  /// For int8 weights, a fixed scale (a float) and offset (int8) of the hidden states and of the query's latent. Each
  /// has one element. Without them every token gets its own scale.
  Tensor hidden_scale{};
  Tensor hidden_offset{};
  Tensor q_latent_scale{};
  Tensor q_latent_offset{};

  /// How the weights' rotary rows pair up. Either way, queries and the cache hold a pair at i and i + Dr / 2.
  Pairing pairing = Pairing::kAdjacent;
};

/// Copies a matrix, or one per head, into `out`'s layout (plain or tiled) and type. Another float type gets the real
/// values. int8 from any other type is quantised row by row, and fills out.scale [N]. Within one type the codes are
/// copied, so the source's scale and bias still apply.
CallInfo pack_projection(const Projection& source, const Projection& out, const Context& context = {});

struct MlaPreprocessOptions {
  Tensor out_rope{};   ///< output: F [T, H, Dr], to hold the queries' rotary channels apart
  Tensor out_scale{};  ///< [H]: makes `out` int8, as i8(q * out_scale); needs out_rope
  Tensor q_latent{};   ///< output: F [T, Rq], the normalised latent, which a sparse indexer takes
};

/// Turns hidden states into queries that attend to latents, and writes each token's latent key to the cache:
///
///   x = norm(hidden)         (c, k_rope) = kv_down(x)         (q, q_rope)[h] = q_up(norm(q_down(x)))
///   cache[slot] = (norm(c), rope(k_rope))                     out[h] = (q[h] * k_up[h], rope(q_rope[h]))
///
///   hidden    F [T, E]
///   cos, sin  [T, Dr]: each token's table row, with an entry for every channel; both left out for no rotation
///   cache     one head of L + Dr channels, in any layout and format; int8 with a fixed scale gets i8(x / scale)
///   slots     [T], int32 or int64: page * page_size + offset. A negative slot writes nothing.
///   out       F [T, H, L + Dr], or [T, H, L] beside out_rope. No softmax scale is applied.
CallInfo mla_preprocess(const Tensor& hidden, const MlaWeights& weights, const Tensor& cos, const Tensor& sin,
                        const Cache& cache, const Tensor& slots, const Tensor& out,
                        const MlaPreprocessOptions& options = {}, const Context& context = {});

/// out[t, h] = v_up[h] * latents[t, h], for mla_attention's result F [T, H, L]. out is F [T, H, Dv].
CallInfo mla_project_values(const Tensor& latents, const MlaWeights& weights, const Tensor& out,
                            const Context& context = {});

/// Turns the cache's rows at `slots` [S] into keys F [S, H, Dn + Dr] and values F [S, H, Dv] for `attention`, which is
/// the cheaper way through a long prefill. A negative slot gives zeros.
CallInfo mla_expand(const Cache& cache, const Tensor& slots, const MlaWeights& weights, const Tensor& k,
                    const Tensor& v, const Context& context = {});

}  // namespace attnkit
