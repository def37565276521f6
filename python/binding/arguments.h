// Turns a Python call's keyword arguments into the library's types. The binding only translates: every rule about
// shapes and values belongs to the library.
#pragma once

#include <nanobind/nanobind.h>

#include <forward_list>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "attnkit/attention.h"
#include "attnkit/sparse_mla.h"

namespace attnkit::python {

namespace nb = nanobind;

// What a call's arguments have in common, and what must outlive it.
struct CallState {
  const char* operator_name;
  std::vector<nb::object> kept;
  std::forward_list<float> numbers;
  nb::object first_array;  // scratch memory comes from its library, and so does the default stream
  Device device;
};

// The keyword arguments of a call, or the fields of one of them. One that is missing or None takes its default.
class Arguments {
 public:
  Arguments(CallState& state, const nb::dict& values, std::string prefix = {});

  nb::handle object(const char* name);  // invalid if missing or None
  Tensor tensor(const char* name) { return to_tensor(name, object(name)); }
  std::vector<Tensor> tensors(const char* name);
  Cache cache(const char* name);
  KeyStream key_stream(const char* name);
  Window window(const char* name);
  bool flag(const char* name, bool otherwise = false);
  int64_t integer(const char* name, int64_t otherwise = 0);
  std::optional<float> real(const char* name);

  // An enumerator, given as a member of the attnkit enum called `type`. The default is the first.
  template <class Enum>
  Enum choice(const char* name, const char* type) {
    return static_cast<Enum>(enum_value(name, type));
  }

  // The fields of `value`, an instance of the attnkit class called `type`.
  Arguments fields(const char* name, nb::handle value, const char* type);

  // Refuses keywords that nothing has read, and runs the operator with the `context` argument, without the GIL.
  void run(const std::function<CallInfo(const Context&)>& operation);

  [[noreturn]] void fail(const char* name, const std::string& problem) const;

 private:
  struct Entry {
    std::string_view name;
    nb::object value;
    bool read = false;
  };

  Tensor to_tensor(const char* name, nb::handle array);
  Tensor view_array(nb::handle array);
  int enum_value(const char* name, const char* type);
  template <class T>
  std::optional<T> cast(const char* name, nb::handle value, const char* expected) const;

  CallState& state_;
  std::vector<Entry> entries_;  // few are given and many asked for, so a scan beats hashing each name
  std::string prefix_;
};

// A static Operator adds a function of keyword arguments to the module.
struct Operator {
  using Function = void (*)(Arguments&);
  Operator(const char* name, Function function) noexcept;

  static inline const Operator* first = nullptr;
  const char* name;
  Function function;
  const Operator* next;
};

}  // namespace attnkit::python
