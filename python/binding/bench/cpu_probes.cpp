// The CPU's ceilings. The probes share no code with the kernels, so that a slow primitive cannot lower the bar too.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <omp.h>

#include <array>
#include <cstring>
#include <string_view>
#include <vector>

#include "bench.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace attnkit::python {
namespace {

constexpr int kLineBytes = 64;
// Threads take pieces as they finish others, because cores need not be equally fast.
constexpr int kPiecesPerThread = 16;

// One load brings in a whole cache line, so this is the limit for every instruction set. Some cores need several
// streams to keep enough lines in flight, and others lose half their bandwidth to more than two.
uint64_t read_memory(uintptr_t address, int64_t bytes, int threads, int streams) {
  const auto* memory = reinterpret_cast<const uint8_t*>(address);
  const int pieces = threads * kPiecesPerThread;
  const int64_t stream_bytes = bytes / pieces / streams;
  uint64_t sum = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(+ : sum)
  for (int piece = 0; piece < pieces; ++piece) {
    const uint8_t* first = memory + stream_bytes * streams * piece;
    for (int64_t at = 0; at < stream_bytes; at += kLineBytes) {
      for (int stream = 0; stream < streams; ++stream) sum += first[stream * stream_bytes + at];
    }
  }
  return sum;
}

// Whole cache lines, with stores that do not read their destination first. memcpy uses those only past a size of its
// own choosing.
void copy_lines(char* to, const char* from, int64_t bytes) {
#if defined(__x86_64__)
  for (int64_t at = 0; at < bytes; at += kLineBytes) {
    for (int64_t piece = at; piece < at + kLineBytes; piece += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + piece), *reinterpret_cast<const __m128i*>(from + piece));
    }
  }
  _mm_sfence();
#else
  std::memcpy(to, from, bytes);
#endif
}

// Both addresses are aligned to a cache line.
void copy_memory(uintptr_t to, uintptr_t from, int64_t bytes, int threads) {
  const int pieces = threads * kPiecesPerThread;
  const int64_t share = bytes / pieces / kLineBytes * kLineBytes;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int piece = 0; piece < pieces; ++piece) {
    copy_lines(reinterpret_cast<char*>(to) + piece * share, reinterpret_cast<const char*>(from) + piece * share, share);
  }
}

// Enough independent sums to hide the latency of each instruction below, within x86's 16 registers.
constexpr int kSums = 12;

// The factors. They are not zero, which draws less power and so can run at a higher clock.
constexpr std::array<float, 16> kFactors{.11F, -.23F, .37F, -.41F, .53F, -.67F, .71F, -.83F,
                                         .13F, -.29F, .31F, -.43F, .59F, -.61F, .73F, -.89F};

void multiply_portable(int64_t loops) {
  using Floats = float __attribute__((vector_size(16)));
  Floats sums[kSums];
  for (int i = 0; i < kSums; ++i) sums[i] = Floats{} + kFactors[i];
  const volatile float opaque = kFactors[0];
  const Floats factor = Floats{} + opaque;
  for (int64_t loop = 0; loop < loops; ++loop) {
#pragma GCC unroll kSums
    for (Floats& sum : sums) sum = sum * factor + factor;
  }
  for (const Floats& sum : sums) {
    [[maybe_unused]] const volatile Floats used = sum;
  }
}

// A loop that applies `step` to each sum, register \r. It is assembly, so that no compiler flag or optimisation counts.
#define ATTNKIT_EACH_SUM ".irp r,0,1,2,3,4,5,6,7,8,9,10,11\n"
#if defined(__x86_64__)
#define ATTNKIT_LOOP(vector, step)                                                                                     \
  [](int64_t loops) {                                                                                                  \
    asm volatile("vzeroall\n vmovups (%1), %%" vector "14\n vmovups (%1), %%" vector "15\n 1:\n" ATTNKIT_EACH_SUM step \
                 "\n .endr\n dec %0\n jnz 1b\n vzeroupper"                                                             \
                 : "+r"(loops)                                                                                         \
                 : "r"(kFactors.data())                                                                                \
                 : "cc", "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",     \
                   "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                                              \
  }
#define ATTNKIT_DOT(vector, name) ATTNKIT_LOOP(vector, name " %%" vector "14, %%" vector "15, %%" vector "\\r")
#define ATTNKIT_BYTE_DOT(vector)                                              \
  ATTNKIT_LOOP(vector, "vpmaddubsw %%" vector "14, %%" vector "15, %%" vector \
                       "13\n"                                                 \
                       "vpmaddwd %%" vector "13, %%" vector "15, %%" vector   \
                       "13\n"                                                 \
                       "vpaddd %%" vector "13, %%" vector "\\r, %%" vector "\\r")
// A product of tiles takes 16 cycles, so this makes a sixteenth of the loops. It puts the thread's configuration back.
#define ATTNKIT_TILE_DOT(name)                                                                      \
  [](int64_t loops) {                                                                               \
    std::array<uint8_t, 64> saved{}, squares{1};                                                    \
    for (size_t tile = 0; tile < 8; ++tile) squares[16 + 2 * tile] = 64, squares[48 + tile] = 16;   \
    asm volatile(                                                                                   \
        "sttilecfg (%2)\n ldtilecfg (%3)\n tileloadd (%1,%4), %%tmm6\n tileloadd (%1,%4), %%tmm7\n" \
        "1:\n .irp r,0,1,2,3,4,5,0,1,2,3,4,5\n" name                                                \
        " %%tmm6, %%tmm7, %%tmm\\r\n .endr\n"                                                       \
        "sub $16, %0\n jg 1b\n ldtilecfg (%2)"                                                      \
        : "+&r"(loops)                                                                              \
        : "r"(kFactors.data()), "r"(saved.data()), "r"(squares.data()), "r"(int64_t{0})             \
        : "cc", "memory");                                                                          \
  }
#elif defined(__aarch64__)
// Arm has 32 registers and up to four pipes, so each step feeds two sums: v\r and v(16 + \r). Steps are given as
// encodings, which need no assembler extension.
#define ATTNKIT_DOT(encoding)                                                                                       \
  [](int64_t loops) {                                                                                               \
    asm volatile("ld1 {v14.4s, v15.4s}, [%1]\n" ATTNKIT_EACH_SUM                                                    \
                 ".inst 0x4F000400 + \\r, 0x4F000410 + \\r\n .endr\n"                                               \
                 "1:\n" ATTNKIT_EACH_SUM ".inst " encoding " + \\r, " encoding                                      \
                 " + 16 + \\r\n .endr\n"                                                                            \
                 "subs %0, %0, 1\n b.ne 1b"                                                                         \
                 : "+r"(loops)                                                                                      \
                 : "r"(kFactors.data())                                                                             \
                 : "cc", "memory", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v14", \
                   "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27");      \
  }
#endif

struct Instruction {
  std::string_view name;
  std::string_view needs;  // a part of the name of every kernel set that may use it
  bool int8;
  int products;  // for each of the kSums steps
  bool available;
  void (*loop)(int64_t);
};

const std::vector<Instruction>& instructions() {
  static const std::vector<Instruction> kAll = {
    {"portable", "", false, 4, true, multiply_portable},
#if defined(__x86_64__)
    {"vfmadd/256", "avx", false, 8, true, ATTNKIT_DOT("ymm", "vfmadd231ps")},
    {"vfmadd/512", "avx512", false, 16, true, ATTNKIT_DOT("zmm", "vfmadd231ps")},
    {"vdpbf16ps", "bf16", false, 32, true, ATTNKIT_DOT("zmm", "vdpbf16ps")},
    {"vpmaddubsw/256", "avx", true, 32, true, ATTNKIT_BYTE_DOT("ymm")},
    {"vpmaddubsw/512", "avx512", true, 64, true, ATTNKIT_BYTE_DOT("zmm")},
    {"vpdpbusd/256", "avx2_vnni", true, 32, true, ATTNKIT_DOT("ymm", "%{vex%} vpdpbusd")},
    {"vpdpbusd", "avx512_", true, 64, __builtin_cpu_supports("avx512vnni") != 0, ATTNKIT_DOT("zmm", "vpdpbusd")},
    {"tdpbf16ps", "amx", false, 512, true, ATTNKIT_TILE_DOT("tdpbf16ps")},
    {"tdpbssd", "amx", true, 1024, true, ATTNKIT_TILE_DOT("tdpbssd")},
#elif defined(__aarch64__)
    {"fmla", "neon", false, 8, true, ATTNKIT_DOT("0x4E2FCDC0")},
    {"bfdot", "bf16", false, 16, true, ATTNKIT_DOT("0x6E4FFDC0")},
    {"bfmmla", "mmla", false, 32, true, ATTNKIT_DOT("0x6E4FEDC0")},
    {"smmla", "mmla", true, 64, true, ATTNKIT_DOT("0x4E8FA5C0")},
#if defined(__linux__)
    {"sdot", "neon", true, 32, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0, ATTNKIT_DOT("0x4E8F95C0")},
#endif
#endif
  };
  return kAll;
}

// Indices into instructions(). Integers can also be multiplied as floats.
std::vector<int> allowed_instructions(std::string_view kernel_set, bool int8) {
  std::vector<int> allowed;
  for (int index = 0; const Instruction& instruction : instructions()) {
    const bool in_set = kernel_set.find(instruction.needs) != std::string_view::npos;
    if (in_set && instruction.available && (int8 || !instruction.int8)) allowed.push_back(index);
    ++index;
  }
  return allowed;
}

// Returns the operations done.
int64_t multiply(int index, int threads) {
  constexpr int64_t kLoops = 100'000;  // some milliseconds in all
  const Instruction& instruction = instructions().at(index);
  const int pieces = threads * kPiecesPerThread;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int piece = 0; piece < pieces; ++piece) instruction.loop(kLoops);
  return 2 * kLoops * kSums * instruction.products * pieces;
}

}  // namespace

void bind_cpu_probes(nanobind::module_& module) {
  module.def("cpu_threads", [] { return omp_get_max_threads(); });
  module.def("cpu_read", read_memory);
  module.def("cpu_copy", copy_memory);
  module.def("cpu_instructions", allowed_instructions);
  module.def("cpu_multiply", multiply);
}

}  // namespace attnkit::python
