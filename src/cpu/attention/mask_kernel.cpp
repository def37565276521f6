#include "cpu/attention/mask_summary.h"
#include "cpu/rows/codec.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Bools count as int8.
template <DType kType>
ATTNKIT_INLINE KeyWord classify(const char* terms) {
  KeyWord word;
  ATTNKIT_UNROLL
  for (int key = 0; key < kWordKeys; key += kLanes) {
    const Floats x = load<kType>(terms + key * kSizeOf<kType>);
    word.visible |= uint64_t{lane_bits(kType == DType::kInt8 ? x != 0 : x != -kInfinity)} << key;
    word.plain |= uint64_t{lane_bits(kType == DType::kInt8 ? x != 0 : x == 0)} << key;
  }
  return word;
}

template <DType kType>
void summarise(const Mask& mask, const char* terms, Range planes, Range keys, SummaryRow to) {
  const int64_t stride = mask.terms.stride[3];
  Range extent{keys.begin, keys.begin};
  for (int first = keys.begin / kWordKeys * kWordKeys; first < keys.end && keys.size() > 0; first += kWordKeys) {
    const Range own = intersect(keys, {first, first + kWordKeys});
    KeyWord word{0, ~uint64_t{0}};
    for (int plane = planes.begin; plane < planes.end; ++plane) {
      const char* from = terms + mask.plane_offset(plane) + first * stride;
      char gathered[kWordKeys * kSizeOf<kType>];
      if (own.size() < kWordKeys || stride != kSizeOf<kType>) {
        memset(gathered, 0, sizeof gathered);
        for (int i = own.begin - first; i < own.end - first; ++i)
          memcpy(gathered + i * kSizeOf<kType>, from + i * stride, kSizeOf<kType>);
        from = gathered;
      }
      const KeyWord more = classify<kType>(from);
      word = {word.visible | more.visible, word.plain & more.plain};
    }
    word.visible &= bits_of(own, first);
    word.plain &= word.visible;
    to.set(first / kWordKeys, word);
    if (word.visible == 0) continue;
    if (extent.size() == 0) extent.begin = first + __builtin_ctzll(word.visible);
    extent.end = first + kWordKeys - __builtin_clzll(word.visible);
  }
  to.header() = {keys, extent};
}

}  // namespace
}  // namespace attnkit::cpu::ATTNKIT_ISA

namespace attnkit::cpu {

template <>
void summarise_row<ATTNKIT_ISA::kThisSet>(const Mask& mask, const char* terms, Range planes, Range keys,
                                          SummaryRow to) {
  ATTNKIT_ISA::with_type(mask.terms.dtype == DType::kBool ? DType::kInt8 : mask.terms.dtype, [&]<DType kType>() {
    if constexpr (kType != DType::kFloat8E4M3) ATTNKIT_ISA::summarise<kType>(mask, terms, planes, keys, to);
  });
}

}  // namespace attnkit::cpu
