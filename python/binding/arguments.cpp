#include "arguments.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <cmath>
#include <cstring>
#include <limits>

#include "core/float_mode.h"

namespace attnkit::python {
namespace {

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

// The table points to constants, for the library's sake. Here the objects behind it are the binding's own.
template <class T>
T& writable(const T* pointer) {
  return *const_cast<T*>(pointer);
}

bool is_instance(nb::handle value, const char* type) {
  static std::vector<std::pair<const char*, nb::handle>> known;
  const auto entry = std::ranges::find(known, type, &decltype(known)::value_type::first);
  nb::handle found = entry == known.end() ? nb::handle() : entry->second;
  if (!found) known.emplace_back(type, found = imported("attnkit", type));
  return PyType_IsSubtype(Py_TYPE(value.ptr()), reinterpret_cast<PyTypeObject*>(found.ptr()));
}

bool is_array(nb::handle value) {
  static const nb::handle dlpack = interned("__dlpack__");
  return !PyFloat_Check(value.ptr()) && nb::hasattr(value, dlpack);
}

constexpr double kRoundsToInfinity = 0x1.FFFFFFp127;

const char* text_of(nb::handle key) { return nb::cast<const char*>(key); }

}  // namespace

Arguments::Arguments(const char* operator_name, const Fields& fields, const nb::dict& given)
    : operator_name_(operator_name) {
  arrays_.reserve(16);
  for (const auto& [key, value] : given) {
    if (read_keyword(fields, 0, text_of(key), value)) continue;
    const std::string call = std::string(operator_name) + "()";
    throw nb::type_error((call + " got an unexpected keyword argument '" + text_of(key) + "'").c_str());
  }
}

bool Arguments::read_keyword(const Fields& fields, unsigned traits, const char* keyword, nb::handle value) {
  for (const Field& field : fields) {
    if (!field.name || field.name[0] != keyword[0] || strcmp(field.name, keyword) != 0) continue;
    read(field, {field.name}, field.traits | traits, value);
    return true;
  }
  return std::ranges::any_of(fields, [&](const Field& options) {
    return !options.name && read_keyword(std::get<Record>(options.value).fields(), kOptional, keyword, value);
  });
}

void Arguments::read(const Field& field, const Name& name, unsigned traits, nb::handle value) {
  if (value.is_none()) {
    if (!(traits & kOptional)) fail(name, "is required");
    return;
  }
  const Overloaded by_kind{
      [&](const Tensor* to) {
        if (!(traits & kScale) || is_array(value))
          return arrays_.push_back({name, nb::borrow(value), &writable(to), traits});
        writable(to) = Tensor(&scales_.emplace_front(read_float(name, value)), DType::kFloat32, {});
      },
      [&](const std::span<const Tensor>* to) { read_list(writable(to), name, value); },
      [&](const Record& to) { read_record(to.fields(), name, traits, value); },
      [&](const Choice& to) {
        static const nb::handle number = interned("_value_");
        if (!is_instance(value, to.type)) fail_type(name, value, std::string("an attnkit.") + to.type);
        writable(to.value) = nb::cast<uint8_t>(value.attr(number));
      },
      [&](const bool* to) {
        if (nb::isinstance<nb::str>(value)) fail_type(name, value, "True or False");
        writable(to) = static_cast<bool>(nb::bool_(value));
      },
      [&](const int* to) { writable(to) = read_as<int>(name, value, "an integer of 32 bits"); },
      [&](const int64_t* to) { writable(to) = read_as<int64_t>(name, value, "an integer of 64 bits"); },
      [&](const float* to) { writable(to) = read_float(name, value); },
      [&](const std::optional<float>* to) { writable(to) = read_float(name, value); },
      [&](const Window* to) { writable(to) = read_window(name, value); },
      [&](const std::string_view* to) { writable(to) = kernel_set_ = read_as<std::string>(name, value, "a string"); },
      [&](void* const* to) {
        writable(to) = reinterpret_cast<void*>(read_as<uintptr_t>(name, value, "a cudaStream_t as an integer"));
        has_stream_ = true;
      }};
  std::visit(by_kind, field.value);
}

void Arguments::read_record(const Fields& fields, const Name& name, unsigned traits, nb::handle value) {
  if (!is_instance(value, fields.type())) {
    const Field& first = *fields.begin();
    const bool takes_bare_array = (first.traits & kMain) && first.get<Tensor>();
    if (!takes_bare_array) fail_type(name, value, std::string("an attnkit.") + fields.type());
    return read(first, name, traits_within(first, traits), value);
  }
  for (const auto& [key, member] : nb::steal<nb::dict>(PyObject_GenericGetDict(value.ptr(), nullptr))) {
    if (member.is_none()) continue;
    const char* attribute = text_of(key);
    const Field* field = std::ranges::find_if(fields, [&](const Field& each) { return !strcmp(each.name, attribute); });
    if (field != fields.end()) read(*field, name_of(*field, name), traits_within(*field, traits), member);
  }
}

void Arguments::read_list(std::span<const Tensor>& list, Name name, nb::handle value) {
  const nb::list arrays(value);
  std::vector<Tensor>& tensors = lists_.emplace_front(arrays.size());
  list = tensors;
  for (name.index = 0; name.index < std::ssize(tensors); ++name.index) {
    read({name.path[0], &tensors[name.index]}, name, 0, arrays[name.index]);
  }
}

Window Arguments::read_window(const Name& name, nb::handle value) {
  if (!PySequence_Check(value.ptr()) || PySequence_Size(value.ptr()) != 2) {
    PyErr_Clear();
    fail_type(name, value, "a pair of integers (left, right)");
  }
  const auto side = [&](int index) {
    int64_t keys = 0;
    const nb::object given = value[index];
    if (!nb::try_cast(given, keys)) {
      fail(name, "has a side of ", nb::repr(given).c_str(), ", expected an integer of 64 bits, with -1 for unbounded");
    }
    return keys;
  };
  return {side(0), side(1)};
}

float Arguments::read_float(const Name& name, nb::handle value) {
  if (is_array(value)) arrays_.push_back({name, nb::borrow(value), nullptr, 0});
  const auto wide = read_as<double>(name, value, "a number");
  const FloatMode mode;
  if (std::isfinite(wide) && std::abs(wide) >= kRoundsToInfinity) {
    fail(name, "is ", wide, ", which float32 cannot hold");
  }
  // Zero can mean "none", so nothing else may round to it.
  const auto narrow = static_cast<float>(wide);
  return narrow == 0 && wide != 0 ? std::copysign(std::numeric_limits<float>::denorm_min(), narrow) : narrow;
}

template <class T>
T Arguments::read_as(const Name& name, nb::handle value, const char* expected) const {
  T result{};
  if (!nb::try_cast(value, result)) fail_type(name, value, expected);
  return result;
}

void Arguments::fail_type(const Name& name, nb::handle value, const std::string& expected) const {
  static const nb::handle spell = imported("attnkit._types", "spell");
  fail(name, "is ", nb::cast<std::string>(spell(value)), ", expected ", expected);
}

nb::list describe_fields(const Fields& fields, unsigned traits) {
  using Described = std::pair<const char*, nb::object>;
  const Overloaded by_kind{[](const Tensor*) {
                             return Described{"Tensor", nb::none()};
                           },
                           [](const std::span<const Tensor>*) {
                             return Described{"Tensor[]", nb::none()};
                           },
                           [](const Record& record) {
                             const Fields inner = record.fields();
                             return Described{inner.type(), describe_fields(inner, kKeyword)};
                           },
                           [](const Choice& choice) {
                             return Described{choice.type, nb::int_(*choice.value)};
                           },
                           [](const bool* flag) {
                             return Described{"bool", nb::bool_(*flag)};
                           },
                           [](const int* number) {
                             return Described{"int", nb::int_(*number)};
                           },
                           [](const int64_t* number) {
                             return Described{"SymInt", nb::int_(*number)};
                           },
                           [](const float* number) {
                             return Described{"float", nb::float_(*number)};
                           },
                           [](const std::optional<float>*) {
                             return Described{"float", nb::none()};
                           },
                           [](const Window* window) {
                             return Described{"SymInt[]", nb::make_tuple(window->left, window->right)};
                           },
                           [](const std::string_view*) {
                             return Described{"str", nb::none()};
                           },
                           [](void* const*) {
                             return Described{"int", nb::none()};
                           }};
  nb::list all;
  for (const Field& field : fields) {
    const auto [kind, detail] = std::visit(by_kind, field.value);
    field.name ? all.append(nb::make_tuple(field.name, kind, field.traits | traits, detail)) : all.extend(detail);
  }
  return all;
}

}  // namespace attnkit::python
