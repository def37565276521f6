#include "arguments.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <map>
#include <utility>

#include "attnkit/error.h"
#include "dlpack.h"

namespace attnkit::python {
namespace {

// Python helpers are looked up once and never released, so that nothing is freed after the interpreter.
nb::handle imported(const char* module, const char* name) {
  return nb::object(nb::module_::import_(module).attr(name)).release();
}

nb::handle public_type(const char* name) {
  static std::map<std::string_view, nb::handle> known;
  nb::handle& type = known[name];
  if (!type) type = imported("attnkit", name);
  return type;
}

// Results carry no graph, so a backward pass would leave the operator out without a word.
bool wants_gradient(nb::handle array) {
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  static const nb::handle records_gradients = imported("attnkit._arrays", "records_gradients");
  return nb::getattr(array, requires_grad, Py_False).is(Py_True) && nb::cast<bool>(records_gradients(array));
}

std::string class_of(nb::handle value) { return nb::inst_name(value).c_str(); }

}  // namespace

Operator::Operator(const char* name, Function function) noexcept
    : name(name), function(function), next(std::exchange(first, this)) {}

Arguments::Arguments(CallState& state, const nb::dict& values, std::string prefix)
    : state_(state), prefix_(std::move(prefix)) {
  entries_.reserve(values.size());
  for (const auto& [key, value] : values) entries_.push_back({nb::cast<std::string_view>(key), nb::borrow(value)});
}

void Arguments::fail(const char* name, const std::string& problem) const {
  throw ArgumentError(state_.operator_name, prefix_ + name, problem);
}

nb::handle Arguments::object(const char* name) {
  const auto entry = std::ranges::find(entries_, std::string_view(name), &Entry::name);
  if (entry == entries_.end()) return {};
  entry->read = true;
  return entry->value.is_none() ? nb::handle() : nb::handle(entry->value);
}

template <class T>
std::optional<T> Arguments::cast(const char* name, nb::handle value, const char* expected) const {
  if (!value) return std::nullopt;
  T result{};
  if (!nb::try_cast(value, result)) fail(name, "is a " + class_of(value) + ", expected " + expected);
  return result;
}

bool Arguments::flag(const char* name, bool otherwise) {
  const nb::handle value = object(name);
  return value ? static_cast<bool>(nb::bool_(value)) : otherwise;
}

int64_t Arguments::integer(const char* name, int64_t otherwise) {
  return cast<int64_t>(name, object(name), "an integer").value_or(otherwise);
}

std::optional<float> Arguments::real(const char* name) { return cast<float>(name, object(name), "a number"); }

Window Arguments::window(const char* name) {
  const auto sides = cast<std::pair<int64_t, int64_t>>(name, object(name), "a pair of integers (left, right)");
  return sides ? Window{sides->first, sides->second} : Window{};
}

int Arguments::enum_value(const char* name, const char* type) {
  const nb::handle value = object(name);
  if (!value) return 0;
  if (!nb::isinstance(value, public_type(type)))
    fail(name, "is a " + class_of(value) + ", expected an attnkit." + type);
  return nb::cast<int>(value.attr("_value_"));
}

Tensor Arguments::view_array(nb::handle array) {
  if (const std::optional<Tensor> tensor = view_directly(array)) return *tensor;
  static const nb::handle export_array = imported("attnkit._arrays", "export");
  const nb::object exported = state_.kept.emplace_back(export_array(array));
  Tensor tensor = view_capsule(nb::object(exported[0]));
  if (const nb::object dtype = exported[1]; !dtype.is_none()) {
    for (tensor.dtype = DType::kBool; nb::cast<std::string_view>(dtype) != name_of(tensor.dtype);) {
      tensor.dtype = static_cast<DType>(static_cast<int>(tensor.dtype) + 1);
    }
  }
  tensor.read_only |= nb::cast<bool>(exported[2]);
  return tensor;
}

Tensor Arguments::to_tensor(const char* name, nb::handle array) {
  if (!array) return {};
  static const nb::handle no_gradients = imported("attnkit._arrays", "NO_GRADIENTS");
  if (wants_gradient(array)) fail(name, nb::cast<std::string>(no_gradients));
  try {
    const Tensor tensor = view_array(array);
    if (!state_.first_array) {
      state_.first_array = nb::borrow(array);
      state_.device = tensor.device;
    }
    return tensor;
  } catch (const std::invalid_argument& problem) {
    fail(name, problem.what());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail(name, std::string("cannot be read as an array: ") + nb::str(error.value()).c_str());
  }
}

std::vector<Tensor> Arguments::tensors(const char* name) {
  std::vector<Tensor> all;
  if (const nb::handle arrays = object(name)) {
    for (const nb::handle array : arrays) all.push_back(to_tensor(name, array));
  }
  return all;
}

Arguments Arguments::fields(const char* name, nb::handle value, const char* type) {
  if (!nb::isinstance(value, public_type(type)))
    fail(name, "is a " + class_of(value) + ", expected an attnkit." + type);
  return {state_, nb::cast<nb::dict>(value.attr("__dict__")), prefix_ + name + "."};
}

Cache Arguments::cache(const char* name) {
  const nb::handle value = object(name);
  if (!value || !nb::isinstance(value, public_type("Cache"))) return to_tensor(name, value);
  Arguments given = fields(name, value, "Cache");
  Cache cache(to_tensor(name, given.object("data")));
  cache.layout = given.choice<Layout>("layout", "Layout");
  cache.format = given.choice<Format>("format", "Format");
  const nb::handle scale = given.object("scale");
  if (scale && !nb::hasattr(scale, "__dlpack__")) {
    cache.scale = Tensor(&state_.numbers.emplace_front(given.real("scale").value_or(1)), DType::kFloat32, {});
  } else {
    cache.scale = given.tensor("scale");
  }
  cache.offset = given.tensor("offset");
  cache.rope = given.tensor("rope");
  return cache;
}

KeyStream Arguments::key_stream(const char* name) {
  const nb::handle value = object(name);
  if (!value) return {};
  Arguments given = fields(name, value, "KeyStream");
  return {.cache = given.cache("cache"),
          .page_table = given.tensor("page_table"),
          .kv_lens = given.tensor("kv_lens"),
          .cu_seqlens_kv = given.tensor("cu_seqlens_kv"),
          .indices = given.tensor("indices"),
          .index_lens = given.tensor("index_lens"),
          .index_mode = given.choice<IndexMode>("index_mode", "IndexMode"),
          .causal = given.flag("causal"),
          .window = given.window("window"),
          .ratio = given.integer("ratio", 1),
          .residual = given.tensor("residual"),
          .q_positions = given.tensor("q_positions")};
}

void Arguments::run(const std::function<CallInfo(const Context&)>& operation) {
  const nb::handle given_context = object("context");
  for (const Entry& entry : entries_) {
    if (entry.read) continue;
    const std::string call = std::string(state_.operator_name) + "()";
    throw nb::type_error((call + " got an unexpected keyword argument '" + std::string(entry.name) + "'").c_str());
  }

  Context context;
  std::optional<uintptr_t> stream;
  std::string kernel_set;
  nb::handle on_result;
  if (given_context) {
    Arguments given = fields("context", given_context, "Context");
    context.stage = static_cast<Stage>(given.integer("stage"));
    context.threads = given.cast<int>("threads", given.object("threads"), "an integer").value_or(0);
    context.workspace = given.tensor("workspace");
    context.check_values = given.flag("check_values");
    stream = given.cast<uintptr_t>("stream", given.object("stream"), "a cudaStream_t as an integer");
    kernel_set = given.cast<std::string>("kernel_set", given.object("kernel_set"), "a string").value_or("");
    context.kernel_set = kernel_set;
    on_result = given.object("on_result");
  }
  if (state_.device.type == DeviceType::kCuda) {
    static const nb::handle current_stream = imported("attnkit._arrays", "current_stream");
    static const nb::handle scratch = imported("attnkit._arrays", "scratch");
    const nb::object current = current_stream(state_.first_array);
    if (!stream && !current.is_none()) stream = nb::cast<uintptr_t>(current);
    // The array library's allocator orders reuse on its current stream only.
    if (!current.is_none() && stream == nb::cast<uintptr_t>(current)) {
      context.allocate = [this](size_t bytes) {
        const nb::gil_scoped_acquire gil;
        const nb::object memory = state_.kept.emplace_back(scratch(state_.first_array, bytes));
        return to_tensor("workspace", memory).data;
      };
    }
    context.stream = reinterpret_cast<void*>(stream.value_or(0));  // NOLINT(performance-no-int-to-ptr)
  }

  CallInfo info;
  {
    const nb::gil_scoped_release others_may_run;
    info = operation(context);
  }
  if (on_result) on_result(info.kernel, info.workspace_bytes, info.plan_size);
}

}  // namespace attnkit::python
