// Picks a kernel set at run time. A kernel is declared once, as a template over the set,
//
//   template <KernelSet> void rope_rows(const RopeProblem& problem, int64_t row);
//
// a *kernel.cpp defines rope_rows<kThisSet>, and the operator's `run` fetches the right one:
//
//   const KernelSet set = kernel_set(call);
//   const auto kernel = ATTNKIT_KERNEL(set, rope_rows);
//   const CallInfo info{kernel_name<"rope">(set)};
#pragma once

#include <array>
#include <string_view>

#include "core/backend.h"

namespace attnkit::cpu {

// On each processor family, a later set has all the instructions of the earlier ones.
enum class KernelSet : uint8_t { kPortable, kNeon, kNeonBf16, kAvx2, kAvx512, kAvx512Vnni, kAvx512Bf16 };
constexpr std::array<std::string_view, 7> kSetNames = {"portable", "neon",        "neon_bf16",  "avx2",
                                                       "avx512",   "avx512_vnni", "avx512_bf16"};

constexpr int lanes_of(KernelSet set) { return set >= KernelSet::kAvx512 ? 16 : set == KernelSet::kAvx2 ? 8 : 4; }

// The set that the Context names, or else the best that the processor has and ATTNKIT_CPU_ISA allows.
KernelSet kernel_set(const CpuCall& call);

// Returns visit.template operator()<set>(). Only the sets of this build are instantiated.
template <class Visitor>
auto with_set([[maybe_unused]] KernelSet set, Visitor visit) {
#if defined(__x86_64__)
  if (set == KernelSet::kAvx512Bf16) return visit.template operator()<KernelSet::kAvx512Bf16>();
  if (set == KernelSet::kAvx512Vnni) return visit.template operator()<KernelSet::kAvx512Vnni>();
  if (set == KernelSet::kAvx512) return visit.template operator()<KernelSet::kAvx512>();
  if (set == KernelSet::kAvx2) return visit.template operator()<KernelSet::kAvx2>();
#elif defined(__aarch64__)
  if (set == KernelSet::kNeonBf16) return visit.template operator()<KernelSet::kNeonBf16>();
  if (set == KernelSet::kNeon) return visit.template operator()<KernelSet::kNeon>();
#endif
  return visit.template operator()<KernelSet::kPortable>();
}

// NOLINTBEGIN(bugprone-macro-parentheses): `kernel` names a template
#define ATTNKIT_KERNEL(set, kernel) \
  ::attnkit::cpu::with_set(set, []<::attnkit::cpu::KernelSet kSet>() { return &kernel<kSet>; })
// NOLINTEND(bugprone-macro-parentheses)

// A string literal as a template argument.
struct KernelName {
  std::array<char, 48> text{};

  constexpr KernelName(const char* literal) { append(literal); }  // NOLINT(google-explicit-constructor)
  constexpr KernelName& append(std::string_view more) {
    more.copy(&text.at(std::string_view(text.data()).size()), more.size());
    return *this;
  }
};

// "<set>/<kernel>", in static storage.
template <KernelName kKernel>
std::string_view kernel_name(KernelSet set) {
  return with_set(set, []<KernelSet kSet>() {
    static constexpr KernelName kName =
        KernelName(kSetNames[static_cast<size_t>(kSet)].data()).append("/").append(kKernel.text.data());
    return std::string_view(kName.text.data());
  });
}

}  // namespace attnkit::cpu
