#pragma once
#include <cstdlib>
namespace attnkit::cuda {
inline int tune(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : otherwise;
}
}  // namespace attnkit::cuda
