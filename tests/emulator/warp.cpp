#include "warp.h"

#include "shared_memory.h"

namespace emulator {
namespace {

struct Exchange {
  uint64_t given;
  int source;
  uint64_t received;
};

Exchange& exchange_of(void* const* operands, int lane) { return *static_cast<Exchange*>(operands[lane]); }

void shuffle_lanes(void* const* operands, uint32_t lanes) {
  for_each_lane(lanes, [&](int lane) {
    Exchange& self = exchange_of(operands, lane);
    if (lanes >> self.source & 1) {
      self.received = exchange_of(operands, self.source).given;
    } else {
      poison(&self.received, sizeof self.received);
    }
  });
}

void match_lanes(void* const* operands, uint32_t lanes) {
  for_each_lane(lanes, [&](int lane) {
    Exchange& self = exchange_of(operands, lane);
    for_each_lane(lanes, [&](int other) {
      if (exchange_of(operands, other).given == self.given) self.received |= 1U << other;
    });
  });
}

void only_meet(void* const* /*operands*/, uint32_t /*lanes*/) {}

}  // namespace

uint64_t shuffle_bits(uint32_t mask, uint64_t bits, int source, const Site& site) {
  Exchange exchange{bits, source};
  converge(mask, shuffle_lanes, &exchange, site);
  return exchange.received;
}

uint32_t match_bits(uint32_t mask, uint64_t bits, const Site& site) {
  Exchange exchange{bits};
  converge(mask, match_lanes, &exchange, site);
  return exchange.received;
}

}  // namespace emulator

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
void __syncwarp(unsigned mask, const emulator::Site& site) { converge(mask, emulator::only_meet, nullptr, site); }
