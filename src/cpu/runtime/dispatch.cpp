#include "cpu/runtime/dispatch.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace attnkit::cpu {
namespace {

constexpr const char* kCapVariable = "ATTNKIT_CPU_ISA";

#if defined(__x86_64__)
// For the features that Clang 14's __builtin_cpu_supports does not know. A leaf that the processor lacks reads as 0.
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Leaf(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool has_f16c() { return (Leaf(1).ecx & bit_F16C) != 0; }
bool has_avx_vnni() { return Leaf(7).eax >= 1 && (Leaf(7, 1).eax & bit_AVXVNNI) != 0; }

// Linux lets a process use tiles only once it has asked. It refuses if it is older than 5.16, or if a thread has a
// signal stack that is too small for them.
bool may_use_tiles() {
#if defined(__linux__)
  constexpr unsigned kBf16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  return (Leaf(7).edx & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

bool processor_has(KernelSet set) {
  switch (set) {
    case KernelSet::kPortable:
#if defined(__aarch64__)
    case KernelSet::kNeon:
#endif
      return true;
#if defined(__x86_64__)
    case KernelSet::kAvx2:
      return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    case KernelSet::kAvx2Vnni:
      return processor_has(KernelSet::kAvx2) && has_avx_vnni();
    case KernelSet::kAvx512:
      return processor_has(KernelSet::kAvx2) && __builtin_cpu_supports("avx512f") &&
             __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
             __builtin_cpu_supports("avx512vl");
    case KernelSet::kAvx512Vnni:
      return processor_has(KernelSet::kAvx512) && __builtin_cpu_supports("avx512vnni");
    case KernelSet::kAvx512Bf16:
      return processor_has(KernelSet::kAvx512Vnni) && __builtin_cpu_supports("avx512bf16");
    case KernelSet::kAmx:
      return processor_has(KernelSet::kAvx512Bf16) && may_use_tiles();
#endif
#if defined(__aarch64__) && defined(__linux__)
    case KernelSet::kNeonDot:
      return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
    case KernelSet::kNeonBf16:
      return processor_has(KernelSet::kNeonDot) && (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
    case KernelSet::kNeonMmla:
      return processor_has(KernelSet::kNeonBf16) && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
#endif
    default:
      return false;
  }
}

// Intel's bfloat16 dot product is slower than widening its operands and multiplying those.
bool has_slow_pair_dot() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// The sets that calls may use, best first. The environment is read once.
class UsableSets {
 public:
  static const UsableSets& get(const char* operator_name) {
    static const UsableSets sets(operator_name);
    return sets;
  }

  const KernelSet* begin() const { return sets_.data(); }
  const KernelSet* end() const { return sets_.data() + count_; }

 private:
  explicit UsableSets(const char* operator_name) {
    const char* cap = std::getenv(kCapVariable);  // NOLINT(concurrency-mt-unsafe)
    const bool capped = cap && *cap;
    const auto* highest = capped ? std::ranges::find(kSets, cap, &SetTraits::name) : &kSets.back();
    if (highest == kSets.end()) {
      std::string problem = std::string("is \"") + cap + "\", expected one of";
      for (const SetTraits& set : kSets) problem.append(" ").append(set.name);
      throw ArgumentError(operator_name, kCapVariable, problem);
    }
    for (auto index = highest - kSets.begin(); index >= 0; --index) {
      if (const auto set = static_cast<KernelSet>(index); is_built(set) && processor_has(set)) sets_.at(count_++) = set;
    }
    if (!capped && has_slow_pair_dot()) demote(KernelSet::kAvx512Bf16);
  }

  void demote(KernelSet set) {
    auto* found = std::find(sets_.data(), sets_.data() + count_, set);
    if (end() - found > 1 && found[1] != KernelSet::kPortable) std::swap(found[0], found[1]);
  }

  std::array<KernelSet, kSets.size()> sets_{};
  size_t count_ = 0;
};

std::string_view name_of(KernelSet set) { return traits_of(set).name; }

std::string processor_name() {
#if defined(__x86_64__)
  constexpr unsigned kBrandLeaf = 0x80000002;
  std::array<unsigned, 13> words{};  // the last one ends the string
  for (size_t i = 0; i < 3; ++i) {
    __get_cpuid(kBrandLeaf + i, &words.at(4 * i), &words.at(4 * i + 1), &words.at(4 * i + 2), &words.at(4 * i + 3));
  }
  const std::string brand = reinterpret_cast<const char*>(words.data());
  const size_t first = brand.find_first_not_of(' ');
  return first == std::string::npos ? "x86-64 CPU" : brand.substr(first, brand.find_last_not_of(' ') + 1 - first);
#elif defined(__aarch64__)
  return "AArch64 CPU";
#else
  return "CPU";
#endif
}

}  // namespace

KernelSet kernel_set(const CpuCall& call) {
  const UsableSets& usable = UsableSets::get(call.operator_name);
  const std::string_view wanted = call.context.kernel_set;
  for (const KernelSet set : usable) {
    if (wanted.empty() || wanted == name_of(set)) return set;
  }
  std::string names;
  for (const KernelSet set : usable) names.append(names.empty() ? "" : " or ").append(name_of(set));
  call.fail("kernel_set", "is \"", wanted, "\", expected ", names, " on this CPU");
}

DeviceInfo describe_device() {
  DeviceInfo info{{}, processor_name(), {}};
  for (const KernelSet set : UsableSets::get("devices")) info.kernel_sets.emplace_back(name_of(set));
  return info;
}

}  // namespace attnkit::cpu
