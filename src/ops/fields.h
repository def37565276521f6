// The vocabulary of signatures.h: a call's arguments as a list of names and pointers, which needs no code for any one
// operator to walk.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <variant>

#include "attnkit/attention.h"
#include "core/refusal.h"

namespace attnkit {

enum Trait : uint8_t {
  kWritten = 1,   // in a record: if the record is
  kOptional = 2,  // an operand that may be left out. Options and the fields of records always may
  kMain = 4,      // a record's main array, which goes by the record's name
  kScale = 8,     // a cache's scale: a number will do, and only one for each token is written
  kPlan = 16,     // written at Stage::kPlan, and otherwise read
  kScratch = 32,  // written at every stage
  kKeyword = 64,  // not an operand in torch's schema
};

class Fields;

// An enum, whose default is its first enumerator.
struct Choice {
  const uint8_t* value;
  const char* type;
  uint8_t last;
};

// A struct, with a fields_of.
struct Record {
  const void* object;
  Fields (*list)(const void* object);

  Fields fields() const;
};

struct Field {
  using Value = std::variant<const Tensor*, const std::span<const Tensor>*, Record, Choice, const bool*, const int*,
                             const int64_t*, const float*, const std::optional<float>*, const Window*,
                             const std::string_view*, void* const*>;

  const char* name;  // null for a struct of options, whose fields count as the call's own
  Value value;
  unsigned traits = 0;
  const char* may_be = nullptr;  // the input that this output may overwrite; of a list, its first

  template <class T>
  const T* get() const {
    const T* const* pointer = std::get_if<const T*>(&value);
    return pointer ? *pointer : nullptr;
  }
};

// Held by value, since a call allocates nothing.
class Fields {
 public:
  // `type` is the record's name in Python, or null for options and operands.
  Fields(const char* type, std::initializer_list<Field> fields) : type_(type) { append(fields); }

  Fields& append(std::initializer_list<Field> more) {
    if (count_ + more.size() > kCapacity) throw std::length_error("Fields");
    count_ = std::uninitialized_copy(more.begin(), more.end(), fields_ + count_) - fields_;
    return *this;
  }

  const char* type() const { return type_; }
  const Field* begin() const { return fields_; }
  const Field* end() const { return fields_ + count_; }

 private:
  static constexpr size_t kCapacity = 28;

  const char* type_;
  size_t count_ = 0;
  union {
    Field fields_[kCapacity];  // not initialised until they are appended
  };
};

inline Fields Record::fields() const { return list(object); }

template <class Enum>
Choice choice(const Enum& value, const char* type, Enum last) {
  return {reinterpret_cast<const uint8_t*>(&value), type, static_cast<uint8_t>(last)};
}

template <class Struct>
Record record(const Struct& object) {
  return {&object, [](const void* same) { return fields_of(*static_cast<const Struct*>(same)); }};
}

// The name that errors give to a field of the record called `owner`.
inline Name name_of(const Field& field, const Name& owner) {
  return !field.name || ((field.traits & kMain) && field.get<Tensor>()) ? owner : owner / field.name;
}

// What a field's traits come to within a record whose own are `outer`. Only the main array is as needed as its record.
inline unsigned traits_within(const Field& field, unsigned outer) {
  const unsigned traits = outer & kWritten ? field.traits : field.traits & ~kWritten;
  return field.traits & kMain ? traits | (outer & kOptional) : traits | kOptional;
}

// Whether a call writes a tensor with these traits.
inline bool writes(unsigned traits, const Tensor& tensor, Stage stage) {
  if (traits & kScratch) return stage != Stage::kDescribe;
  if (traits & kPlan) return stage == Stage::kPlan;
  return (traits & kWritten) && stage == Stage::kRun && (!(traits & kScale) || tensor.rank >= 3);
}

// One of an operator's parameters. Its kind is its type in the function.
struct Parameter {
  const char* name;
  unsigned traits = 0;
  const char* may_be = nullptr;

  constexpr Parameter(const char* name, unsigned traits = 0, const char* may_be = nullptr)  // NOLINT(google-explicit-*)
      : name(name), traits(traits), may_be(may_be) {}

  Field of(const Tensor& tensor) const { return {name, &tensor, traits, may_be}; }
  Field of(const std::span<const Tensor>& tensors) const { return {name, &tensors, traits}; }
  Field of(const auto& object) const { return {name, record(object), traits}; }
};

// An operator's function, and a Parameter for each of its arguments. The last is the Context.
template <class... Types>
struct Signature {
  const char* name;
  CallInfo (*function)(Types...);
  std::array<Parameter, sizeof...(Types)> parameters;

  constexpr Signature(const char* name, CallInfo (*function)(Types...), auto... named)
      : name(name), function(function), parameters{named..., Parameter("context", kWritten | kOptional)} {}

  Fields arguments(const std::remove_cvref_t<Types>&... values) const {
    const Parameter* next = parameters.data();
    return {nullptr, {next++->of(values)...}};
  }
};

}  // namespace attnkit
