#pragma once

#include "attnkit/tensor.h"

namespace attnkit {

/// The order of a cache's axes, for N pages of P slots with G KV heads of D channels. Any strides will do, and the G
/// axis may be left out when there is one head.
enum class Layout : uint8_t {
  kBSND,  ///< [N, P, G, D]
  kBNSD,  ///< [N, G, P, D]
  kNZ,    ///< [N, G, D / C, P, C]: strips of C channels, C a power of two
};

/// How a row's bytes encode its channels. A packed format takes any one-byte type. DeepSeek's hold one head, in BSND.
enum class Format : uint8_t {
  kPlain,         ///< an element per channel: float32, float16, bfloat16, int8 or float8_e4m3fn
  kFp8V32,        ///< [N, P, 1, 656]: DeepSeek-V3.2's 576 channels, as FlashMLA stores them
  kFp8V4,         ///< [N, P, 1, 584]: DeepSeek-V4's 512 channels, as FlashMLA stores them
  kFp8Indexer,    ///< [N, P, 1, 132]: 128 channels of indexer key, as DeepGEMM stores them
  kQ8_0,          ///< [N, P, G, 34 * D / 32], or BNSD: ggml's blocks of 32 channels. CPU only
  kQ4_0,          ///< [N, P, G, 18 * D / 32], likewise
  kFp8V41,        ///< [N, P, 1, 528]: DeepSeek-V4.1's 512 channels of float8, each row followed by its scales
  kFp8V41Split,   ///< [N, P, 1, 528]: the same, but a page's scales follow all its codes
  kFp4V41,        ///< [N, P, 1, 288]: DeepSeek-V4.1's 512 channels of E2M1, each row followed by its scales
  kFp4V41Split,   ///< [N, P, 1, 288]: the same, but a page's scales follow all its codes
  kMxfp4Indexer,  ///< [N, P, 1, 68]: 128 channels of indexer key in E2M1; a page's scales follow all its codes
};

/// The last extent of a packed cache whose rows have so many channels. Throws ArgumentError if the format has no such.
int64_t row_bytes(Format format, int64_t channels);

/// Keys or values, with what it takes to decode them. A bare Tensor converts to a plain BSND cache.
///
/// An int8 or float8 element stands for (element + offset) * scale. The rank of `scale` says what shares one:
///   []  or [1]  the tensor (this one may be on the host for any device)
///   [G]         a head
///   [G, D]      a channel
///   [N, P, G]   a token's head; writers choose these scales and store them
struct Cache {
  Tensor data;
  Layout layout = Layout::kBSND;
  Format format = Format::kPlain;
  Tensor scale;   ///< float32, or int64 with the float32's bits in its low half; 1 if left out
  Tensor offset;  ///< [G, D], int32 or float32; needs a scale that is not per token
  Tensor rope;    ///< a row's last channels, if they are stored apart: unquantised, in the same layout

  Cache() = default;
  Cache(const Tensor& plain) : data(plain) {}  // NOLINT(google-explicit-constructor)
};

}  // namespace attnkit
