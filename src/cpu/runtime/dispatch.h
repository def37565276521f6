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

// Better sets come later. A processor that has one may still lack an earlier one, as Ice Lake lacks avx2_vnni.
enum class KernelSet : uint8_t {
  kPortable,
  kNeon,
  kNeonDot,
  kNeonBf16,
  kNeonMmla,
  kAvx2,
  kAvx2Vnni,
  kAvx512,
  kAvx512Vnni,
  kAvx512Bf16,
  kAmx,
};

enum class Family : uint8_t { kAny, kArm, kX86 };

// What the kernels multiply with a single vector instruction. Each includes the one before.
enum class Dots : uint8_t { kShorts, kBytes, kPairs };

struct SetTraits {
  std::string_view name;
  Family family;
  int lanes;
  Dots dots;
};

constexpr std::array kSets = {
    SetTraits{"portable", Family::kAny, 4, Dots::kShorts},    SetTraits{"neon", Family::kArm, 4, Dots::kShorts},
    SetTraits{"neon_dot", Family::kArm, 4, Dots::kBytes},     SetTraits{"neon_bf16", Family::kArm, 4, Dots::kPairs},
    SetTraits{"neon_mmla", Family::kArm, 4, Dots::kPairs},    SetTraits{"avx2", Family::kX86, 8, Dots::kShorts},
    SetTraits{"avx2_vnni", Family::kX86, 8, Dots::kBytes},    SetTraits{"avx512", Family::kX86, 16, Dots::kShorts},
    SetTraits{"avx512_vnni", Family::kX86, 16, Dots::kBytes}, SetTraits{"avx512_bf16", Family::kX86, 16, Dots::kPairs},
    SetTraits{"amx", Family::kX86, 16, Dots::kBytes},  // Intel's dot product of pairs is slow
};

constexpr const SetTraits& traits_of(KernelSet set) { return kSets[static_cast<size_t>(set)]; }
constexpr int lanes_of(KernelSet set) { return traits_of(set).lanes; }

#if defined(__x86_64__)
constexpr Family kThisFamily = Family::kX86;
#elif defined(__aarch64__)
constexpr Family kThisFamily = Family::kArm;
#else
constexpr Family kThisFamily = Family::kAny;
#endif

constexpr bool is_built(KernelSet set) {
#ifdef ATTNKIT_CPU_SETS  // the names, each between slashes
  const std::string_view names = ATTNKIT_CPU_SETS, name = traits_of(set).name;
  for (size_t at = 1; at < names.size(); at = names.find('/', at) + 1) {
    if (names.substr(at, names.find('/', at) - at) == name) return true;
  }
  return false;
#else
  return traits_of(set).family == kThisFamily || traits_of(set).family == Family::kAny;
#endif
}

// The set that the Context names, or else the best that the processor has and ATTNKIT_CPU_ISA allows.
KernelSet kernel_set(const CpuCall& call);

// Returns visit.template operator()<set>(). Only the sets of this build are instantiated.
template <size_t kIndex = kSets.size() - 1, class Visitor>
auto with_set([[maybe_unused]] KernelSet set, Visitor visit) {
  constexpr auto kSet = static_cast<KernelSet>(kIndex);
  if constexpr (kSet == KernelSet::kPortable) {
    return visit.template operator()<kSet>();
  } else {
    if constexpr (is_built(kSet)) {
      if (set == kSet) return visit.template operator()<kSet>();
    }
    return with_set<kIndex - 1>(set, visit);
  }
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
    static constexpr KernelName kName = KernelName(traits_of(kSet).name.data()).append("/").append(kKernel.text.data());
    return std::string_view(kName.text.data());
  });
}

}  // namespace attnkit::cpu
