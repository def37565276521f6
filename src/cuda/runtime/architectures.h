#pragma once

#include <charconv>
#include <string_view>

namespace attnkit::cuda {

// Whether a build for a list such as "80-real,90a-real,100" has code for a compute capability such as 86. Asking the
// driver would create a context on every GPU.
inline bool has_code_for(std::string_view architectures, int capability) {
  const std::string_view entry = architectures.substr(0, architectures.find(','));
  int built = 0;
  const std::string_view suffix = entry.substr(std::from_chars(entry.begin(), entry.end(), built).ptr - entry.begin());
  // Machine code and a family's PTX serve one major version, an architecture's own code only it, and other PTX all.
  const bool one_major = suffix.ends_with("-real") || suffix.starts_with('f');
  const int last = suffix.starts_with('a') ? built : one_major ? built / 10 * 10 + 9 : capability;
  if (built <= capability && capability <= last) return true;
  return entry.size() < architectures.size() && has_code_for(architectures.substr(entry.size() + 1), capability);
}

}  // namespace attnkit::cuda
