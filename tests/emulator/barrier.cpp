#include "barrier.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <utility>
#include <vector>

#include "counters.h"

namespace emulator {
namespace {

constexpr int kMostBytes = (1 << 20) - 1;  // the hardware's limit
// A round with no arrival missing waits only for the thread that starts its copies, which needs few turns.
constexpr int kMostTurnsForBytes = 1 << 12;

std::vector<const SharedBarrier*> in_use;

}  // namespace

void SharedBarrier::init(int arrivals, const Site& site) {
  if (arrivals < 1 || arrivals > kMaxThreads) fault(site, "a barrier expects no arrival, or more than a block has");
  expected_ = missing_ = arrivals;
  bytes_ = rounds_ = 0;
  in_use.push_back(this);
}

void SharedBarrier::arrive(int bytes, const Site& site) { update(1, bytes, site); }

void SharedBarrier::land(int bytes, const Site& site) { update(0, -bytes, site); }

void SharedBarrier::update(int arrivals, int bytes, const Site& site) {
  if (arrivals > missing_) fault(site, "a barrier has more arrivals than it expects");
  if (std::abs(bytes_ + bytes) > kMostBytes) fault(site, "a barrier counts fewer than 2^20 bytes");
  missing_ -= arrivals;
  bytes_ += bytes;
  if (missing_ > 0 || bytes_ != 0) return;
  missing_ = expected_;
  ++rounds_;
}

// The hardware knows only a round's parity, so a waiter that is early or late by two would be misled.
void SharedBarrier::wait(int round, const Site& site) const {
  if (rounds_ < round) fault(site, "a thread waits for a barrier two rounds early");
  for (int turns = 0; rounds_ == round; yield(site)) {
    if (missing_ == 0 && ++turns > kMostTurnsForBytes) fault(site, describe_bytes().c_str());
  }
  if (rounds_ > round + 1) fault(site, "a barrier has gone two rounds past a waiting thread");
}

std::string SharedBarrier::describe_bytes() const {
  return "a barrier was told of " + std::to_string(std::abs(bytes_)) + (bytes_ > 0 ? " more" : " fewer") +
         " bytes than have landed";
}

std::string SharedBarrier::close_all() {
  const std::vector<const SharedBarrier*> barriers = std::exchange(in_use, {});
  int fewest_rounds = INT_MAX;
  for (const SharedBarrier* barrier : barriers) {
    if (barrier->bytes_ != 0) return barrier->describe_bytes();
    fewest_rounds = std::min<int>(fewest_rounds, barrier->rounds_);
  }
  if (!barriers.empty()) counters.barrier_rounds = std::max(counters.barrier_rounds, fewest_rounds);
  return {};
}

}  // namespace emulator
