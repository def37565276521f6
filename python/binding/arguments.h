// Reads a Python call's arguments into an operator's table of them. The binding only translates: every rule about
// shapes and values belongs to the library.
#pragma once

#include <forward_list>
#include <vector>

#include "ops/fields.h"
#include "python_names.h"

namespace attnkit::python {

// As in attnkit/_arrays.py.
enum class Kind : uint8_t { kOther, kTorch, kTorchSubclass, kResult };

// An array that was given, and where its view goes.
struct ArraySlot {
  Name name;
  nb::object array;
  Tensor* tensor;  // null for an array of one element that was read as a number
  unsigned traits;
  Kind kind = Kind::kOther;
};

// Reads all but the arrays, which it only lists. It holds what the values point to, so it must outlive the call.
class Arguments {
 public:
  // What is missing from `given`, or None, keeps its default.
  Arguments(const char* operator_name, const Fields& fields, const nb::dict& given);

  std::vector<ArraySlot>& arrays() { return arrays_; }
  bool has_stream() const { return has_stream_; }

  template <class... Pieces>
  [[noreturn]] void fail(const Name& name, const Pieces&... pieces) const {
    refuse(operator_name_, name, pieces...);
  }

 private:
  bool read_keyword(const Fields& fields, unsigned traits, const char* keyword, nb::handle value);
  void read(const Field& field, const Name& name, unsigned traits, nb::handle value);
  void read_record(const Fields& fields, const Name& name, unsigned traits, nb::handle value);
  void read_list(std::span<const Tensor>& list, Name name, nb::handle value);
  Window read_window(const Name& name, nb::handle value);
  float read_float(const Name& name, nb::handle value);
  template <class T>
  T read_as(const Name& name, nb::handle value, const char* expected) const;
  [[noreturn]] void fail_type(const Name& name, nb::handle value, const std::string& expected) const;

  const char* operator_name_;
  std::vector<ArraySlot> arrays_;
  std::forward_list<std::vector<Tensor>> lists_;
  std::forward_list<float> scales_;
  std::string kernel_set_;
  bool has_stream_ = false;
};

// Each field as (name, kind, traits, detail). The detail is a record's fields, or the default of a number. All
// get `traits` beside their own.
nb::list describe_fields(const Fields& fields, unsigned traits = 0);

}  // namespace attnkit::python
