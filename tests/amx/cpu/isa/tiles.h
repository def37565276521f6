// A software model of src/cpu/isa/tiles.h, after Intel's manual. It stops the process wherever a processor would fault,
// and also if a thread ends without the configuration that it began with. Two variables make it less forgiving:
//   ATTNKIT_AMX_MODEL_HOST=1     each thread begins with tiles of a host's own shapes, as under ggml
//   ATTNKIT_AMX_MODEL_SERIAL=1   products are summed one after another, as a processor unlike the manual might
#pragma once

#include <cstdio>
#include <cstdlib>

#include "core/float_mode.h"
#include "cpu/isa/simd.h"

namespace attnkit::cpu::ATTNKIT_ISA::tiles {
namespace model {

constexpr int kTiles = 8;
constexpr int kMostRows = 16;
constexpr int kMostBytes = 64;
constexpr int kConfigurationBytes = 64;

inline void require(bool condition, const char* fault) {
  if (condition) return;
  fprintf(stderr, "AMX model: %s\n", fault);
  abort();
}

inline bool is_set(const char* variable) { return getenv(variable) != nullptr; }  // NOLINT(concurrency-mt-unsafe)

class State {
 public:
  State() {
    if (is_set("ATTNKIT_AMX_MODEL_HOST")) {
      first_[0] = 1;
      for (int tile = 0; tile < kTiles; ++tile) {
        first_[kBytesAt + 2 * tile] = tile < 4 ? 32 : 64;
        first_[kRowsAt + tile] = tile < 2 ? 8 : 16;
      }
    }
    configure(first_);
  }
  ~State() { require(memcmp(first_, now_, sizeof(now_)) == 0, "a thread's configuration was not put back"); }

  void configure(const void* from) {
    memcpy(now_, from, sizeof(now_));
    memset(words, 0, sizeof(words));
    if (now_[0] == 0) memset(now_, 0, sizeof(now_));
    require(now_[0] <= 1, "no such palette");
    for (int i = 1; i < kConfigurationBytes; ++i) {
      const bool used = (i >= kBytesAt && i < kBytesAt + 2 * kTiles) || (i >= kRowsAt && i < kRowsAt + kTiles);
      require(used || now_[i] == 0, "a reserved byte is set");
    }
    for (int tile = 0; tile < kTiles; ++tile) {
      require(rows(tile) <= kMostRows && bytes(tile) <= kMostBytes, "a tile is too large");
      require((rows(tile) == 0) == (bytes(tile) == 0), "a tile has rows or bytes, but not both");
    }
  }
  void report(void* to) const { memcpy(to, now_, sizeof(now_)); }

  int rows(int tile) const { return now_[kRowsAt + tile]; }
  int bytes(int tile) const { return load_as<uint16_t>(now_ + kBytesAt + 2 * tile); }
  void use(int tile) const {
    require(tile < kTiles && rows(tile) > 0, "a tile is not configured");
    require(bytes(tile) % 4 == 0, "a tile's rows are not whole words");
  }

  const bool serial = is_set("ATTNKIT_AMX_MODEL_SERIAL");
  alignas(kMostBytes) uint32_t words[kTiles][kMostRows][kMostBytes / 4];

 private:
  static constexpr int kBytesAt = 16;
  static constexpr int kRowsAt = 48;
  uint8_t first_[kConfigurationBytes] = {};
  uint8_t now_[kConfigurationBytes];
};

inline State& state() {
  thread_local State own;
  return own;
}

// Replaces each vector of a tile of sums by update(it, the row's words, the first of its columns' words, steps).
template <class Update>
void multiply(int sums, int left, int right, Update update) {
  State& tiles = state();
  for (const int tile : {sums, left, right}) tiles.use(tile);
  require(sums != left && sums != right && left != right, "a product names a tile twice");
  require(tiles.rows(sums) == tiles.rows(left) && tiles.bytes(sums) == tiles.bytes(right) &&
              tiles.bytes(left) == 4 * tiles.rows(right),
          "the shapes of a product's tiles do not match");
  for (int row = 0; row < tiles.rows(sums); ++row) {
    for (int column = 0; column < tiles.bytes(sums) / 4; column += kLanes) {
      uint32_t* at = &tiles.words[sums][row][column];
      store_as(at,
               update(load_as<Words>(at), tiles.words[left][row], &tiles.words[right][0][column], tiles.rows(right)));
    }
  }
}

[[gnu::noinline]] inline void dot_pairs(int sums, int left, int right) {
  const FloatMode mode(Subnormals::kFlushed);
  const bool serial = state().serial;
  multiply(sums, left, right, [&](Words old, const uint32_t* row, const uint32_t* columns, int steps) {
    Floats even{};
    Floats odd{};
    for (int step = 0; step < steps; ++step, columns += kMostBytes / 4) {
      const Words a = splat(row[step]);
      const auto b = load_as<Words>(columns);
      even = multiply_add(low_halves(a), low_halves(b), even);
      if (serial) {
        even = multiply_add(high_halves(a), high_halves(b), even);
      } else {
        odd = multiply_add(high_halves(a), high_halves(b), odd);
      }
    }
    return bits_as<Floats>(old) + (even + odd);
  });
}

[[gnu::noinline]] inline void dot_bytes(int sums, int left, int right) {
  multiply(sums, left, right, [](Words sum, const uint32_t* row, const uint32_t* columns, int steps) {
    const auto even = [](Words x) { return bits_as<Words>(bits_as<Shorts>(x << 8) >> 8); };
    const auto odd = [](Words x) { return bits_as<Words>(bits_as<Shorts>(x) >> 8); };
    for (int step = 0; step < steps; ++step, columns += kMostBytes / 4) {
      const Words a = splat(row[step]);
      const auto b = load_as<Words>(columns);
      sum += bits_as<Words>(dot_shorts(even(a), even(b), dot_shorts(odd(a), odd(b), Ints{})));
    }
    return sum;
  });
}

[[gnu::noinline]] inline void clear(int tile) {
  state().use(tile);
  memset(state().words[tile], 0, sizeof(state().words[tile]));
}

// Calls copy(a row of the tile, its place in memory, bytes).
template <class Copy>
[[gnu::noinline]] void for_rows(int tile, int64_t row_bytes, Copy copy) {
  State& tiles = state();
  tiles.use(tile);
  for (int row = 0; row < tiles.rows(tile); ++row) copy(tiles.words[tile][row], row * row_bytes, tiles.bytes(tile));
}

}  // namespace model

inline void configure(const void* from) { model::state().configure(from); }
inline void read_configuration(void* to) { model::state().report(to); }

template <int kTile>
void clear() {
  model::clear(kTile);
}

template <int kTile>
void load(const void* from, int64_t row_bytes) {
  model::for_rows(kTile, row_bytes,
                  [&](void* row, int64_t at, int bytes) { memcpy(row, static_cast<const char*>(from) + at, bytes); });
}

template <int kTile>
void store(void* to, int64_t row_bytes) {
  model::for_rows(kTile, row_bytes,
                  [&](const void* row, int64_t at, int bytes) { memcpy(static_cast<char*>(to) + at, row, bytes); });
}

template <int kSums, int kLeft, int kRight>
void dot_pairs() {
  model::dot_pairs(kSums, kLeft, kRight);
}

template <int kSums, int kLeft, int kRight>
void dot_bytes() {
  model::dot_bytes(kSums, kLeft, kRight);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::tiles
