#pragma once

#include <map>
#include <string>
#include <string_view>

#include "ggml.h"

namespace attnkit::plugin {

// Prints each kind of node when it is first taken or declined, and how often it was when the log ends.
class Log {
 public:
  ~Log();
  void add(const ggml_tensor& node, bool taken, std::string_view note);

 private:
  std::map<std::string, int64_t> counts_;
};

}  // namespace attnkit::plugin
