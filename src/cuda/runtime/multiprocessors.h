#pragma once

namespace attnkit::cuda {

// From now on, every call of this process divides its work as if a GPU had no more multiprocessors than this, or with
// 0 for all that it has. Returns the limit that held before. It is for checks: a small case then gives each block as
// many tiles and units as a large one would on the whole card.
int limit_multiprocessors(int most);

}  // namespace attnkit::cuda
