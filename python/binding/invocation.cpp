#include "invocation.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <unordered_map>

namespace attnkit::python {
namespace {

// A result of this many elements is made only after the call has passed its checks. For less they are not run twice.
constexpr double kLargeResult = 1 << 24;

struct ArrayType {
  Kind kind;
  const ExchangeApi* api;  // it gives no flags, so it serves only torch, whose tensors are all writable
};

nb::handle helper(const char* name) { return imported("attnkit._arrays", name); }

ArrayType type_of(nb::handle array) {
  static const nb::handle kind_of = helper("kind_of");
  static std::unordered_map<PyObject*, ArrayType> known;
  const nb::handle type = array.type();
  static std::pair<PyObject*, ArrayType> last;
  if (type.is(last.first)) return last.second;
  if (const auto found = known.find(type.ptr()); found != known.end()) return (last = *found).second;
  const auto kind = static_cast<Kind>(nb::cast<int>(kind_of(type)));
  // The reference keeps another type from taking its address.
  return known[type.inc_ref().ptr()] = {kind, kind == Kind::kTorch ? exchange_api(type) : nullptr};
}

DType dtype_named(nb::handle name) {
  for (auto index = static_cast<int>(DType::kFloat64); index > 0; --index) {
    if (nb::cast<std::string_view>(name) == name_of(static_cast<DType>(index))) return static_cast<DType>(index);
  }
  throw std::invalid_argument("has an element type that attnkit does not know");
}

// A result carries no graph, so a backward pass would leave the operator out without a word.
void check_torch_state(nb::handle tensor, bool records_gradients) {
  static const nb::handle requires_grad = interned("requires_grad");
  static const nb::handle is_neg = interned("is_neg");
  static const nb::handle no_gradients = helper("NO_GRADIENTS");
  if (records_gradients && tensor.attr(requires_grad).is(Py_True)) {
    throw std::invalid_argument(nb::cast<std::string>(no_gradients));
  }
  if (tensor.attr(is_neg)().is(Py_True)) {
    throw std::invalid_argument("is a view that torch has not negated yet: pass its resolve_neg()");
  }
}

// torch's limit reaches OpenMP on a new thread only once torch is asked for it.
int torch_threads() {
  static const nb::handle name = interned("torch");
  static nb::handle get_num_threads;
  if (!get_num_threads) {
    const nb::handle torch = PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
    if (!torch || !nb::hasattr(torch, "get_num_threads")) return 0;
    get_num_threads = imported("torch", "get_num_threads");
  }
  return nb::cast<int>(get_num_threads());
}

std::optional<Tensor> view_quickly(nb::handle array) {
  const ExchangeApi* api = type_of(array).api;
  return api ? view_directly(*api, array) : std::nullopt;
}

// The fields of a Result.
struct Result {
  explicit Result(nb::handle result) {
    static const nb::handle names[] = {interned("like"), interned("shape"), interned("dtype")};
    like = result.attr(names[0]);
    shape = nb::cast<nb::tuple>(result.attr(names[1]));
    dtype = result.attr(names[2]);
  }

  double elements() const {
    double product = 1;
    for (const nb::handle extent : shape) product *= static_cast<double>(nb::cast<int64_t>(extent));
    return product;
  }

  nb::object like, dtype;
  nb::tuple shape;
};

// Result.allocate, whose commonest case is worth sparing three calls of Python.
nb::object allocate(nb::handle given, const Result& result, const char* operator_name) {
  static const nb::handle new_empty = interned("new_empty");
  if (type_of(result.like).kind != Kind::kTorch || !result.dtype.is_none() || result.shape.empty()) {
    return given.attr("allocate")(operator_name);
  }
  // torch parses extents in half the time if each is an argument.
  PyObject* array = PyObject_Call(nb::object(result.like.attr(new_empty)).ptr(), result.shape.ptr(), nullptr);
  if (!array) throw nb::python_error();
  return nb::steal(array);
}

class Loans {
 public:
  Tensor view(nb::handle array, bool written = false, void* stream = nullptr) {
    if (const std::optional<Tensor> tensor = view_quickly(array)) return *tensor;
    static const nb::handle ndarray = imported("numpy", "ndarray");
    if (const std::optional<Tensor> tensor = array.type().is(ndarray) ? view_buffer(array) : std::nullopt)
      return *tensor;
    static const nb::handle export_array = helper("export");
    const nb::object exported = export_array(array, written, reinterpret_cast<uintptr_t>(stream));
    Tensor tensor = loans_.emplace_back(consume(nb::object(exported[0]))).tensor;
    if (const nb::object dtype = exported[1]; !dtype.is_none()) tensor.dtype = dtype_named(dtype);
    tensor.read_only |= nb::cast<bool>(exported[2]);
    return tensor;
  }

 private:
  std::vector<Loan> loans_;
};

class Invocation {
 public:
  Invocation(Arguments& arguments, Context& context) : arguments_(arguments), context_(context) {}

  // torch's tensors go first, since they decide the stream for which the other producers must make theirs ready.
  void borrow_arrays() {
    std::optional<bool> records_gradients;
    for_each(Kind::kTorch, [&](const ArraySlot& slot) {
      static const nb::handle is_grad_enabled = imported("torch", "is_grad_enabled");
      if (!records_gradients) records_gradients = is_grad_enabled().is(Py_True);
      // Only floats have such state, and asking for it costs as much as the view.
      const std::optional<Tensor> view = view_quickly(slot.array);
      if (!view || view->dtype >= DType::kFloat8E4M3) check_torch_state(slot.array, *records_gradients);
      if (!slot.tensor) return;
      *slot.tensor = view ? *view : loans_.view(slot.array);
      if (slot.tensor->device.type == DeviceType::kCuda && !on_gpu_) follow_stream_of(slot.array);
    });
    for_each(Kind::kOther, [&](const ArraySlot& slot) {
      if (!slot.tensor) return;
      const bool written = (slot.traits & (kWritten | kPlan)) && writes(slot.traits & ~kScale, {}, context_.stage);
      *slot.tensor = loans_.view(slot.array, written, context_.stream);
    });
    if (context_.threads == 0) context_.threads = torch_threads();
  }

  // Gives each result a shape, a type and a device, but no memory.
  void sketch_results() {
    for_each(Kind::kResult, [&](const ArraySlot& slot) {
      const Result result(slot.array);
      const auto& [model, dtype, extents] = result;
      const Tensor like = loans_.view(model, false, context_.stream);
      Tensor& sketch = *slot.tensor =
          Tensor(static_cast<void*>(nullptr), dtype.is_none() ? like.dtype : dtype_named(dtype), {}, like.device);
      if (nb::len(extents) > Tensor::kMaxRank) throw std::invalid_argument("would have too many axes");
      sketch.rank = static_cast<int>(nb::len(extents));
      uint64_t stride = 1;
      for (int axis = sketch.rank - 1; axis >= 0; stride *= sketch.shape[axis--]) {
        sketch.shape[axis] = nb::cast<int64_t>(extents[axis]);
        sketch.strides[axis] = static_cast<int64_t>(stride);
      }
    });
  }

  // Before it makes a large one, it calls check().
  void make_results(const char* operator_name, const nb::dict& given, const auto& check) {
    for_each(Kind::kResult, [&](ArraySlot& slot) {
      const Result result(slot.array);
      if (result.elements() >= kLargeResult) check();
      const nb::object array = allocate(slot.array, result, operator_name);
      given[slot.name.path[0]] = array;
      *slot.tensor = loans_.view(array, true, context_.stream);
      slot.kind = Kind::kOther;
    });
  }

  // Autograd may have saved what the call has overwritten.
  void report_writes() {
    nb::object written;
    for_each(Kind::kTorch, [&](const ArraySlot& slot) {
      if (!slot.tensor || !writes(slot.traits, *slot.tensor, context_.stage)) return;
      if (!written) written = nb::list();
      nb::borrow<nb::list>(written).append(slot.array);
    });
    if (!written) return;
    static const nb::handle increment_version = imported("torch._C", "_increment_version");
    increment_version(written);
  }

 private:
  template <class Step>
  void for_each(Kind kind, const Step& step) {
    for (ArraySlot& slot : arguments_.arrays()) {
      if (slot.kind != kind) continue;
      try {
        step(slot);
      } catch (const ArgumentError&) {
        throw;
      } catch (const std::invalid_argument& problem) {
        arguments_.fail(slot.name, problem.what());
      } catch (const nb::python_error& error) {
        if (kind == Kind::kResult || !error.matches(PyExc_Exception)) throw;
        arguments_.fail(slot.name, "cannot be read as an array: ", nb::str(error.value()).c_str());
      }
    }
  }

  void follow_stream_of(nb::handle tensor) {
    static const nb::handle current_stream = helper("current_stream");
    on_gpu_ = true;
    const nb::object current = current_stream(tensor);
    if (current.is_none()) return;
    void* stream = reinterpret_cast<void*>(nb::cast<uintptr_t>(current));
    if (!arguments_.has_stream()) context_.stream = stream;
    // torch's allocator orders reuse on its current stream only.
    if (context_.stream != stream) return;
    context_.allocate = [this, tensor](size_t bytes) {
      const nb::gil_scoped_acquire gil;
      static const nb::handle scratch = helper("scratch");
      scratch_ = scratch(tensor, bytes);
      return loans_.view(scratch_).data;
    };
  }

  Arguments& arguments_;
  Context& context_;
  Loans loans_;
  nb::object scratch_;
  bool on_gpu_ = false;
};

}  // namespace

std::optional<CallInfo> invoke(const char* operator_name, const Fields& fields, Context& context, const nb::dict& given,
                               Caller caller, const std::function<CallInfo()>& operation) {
  Arguments arguments(operator_name, fields, given);
  for (ArraySlot& slot : arguments.arrays()) {
    slot.kind = type_of(slot.array).kind;
    if (slot.kind != Kind::kTorchSubclass) continue;
    if (caller == Caller::kUser) return std::nullopt;
    slot.kind = Kind::kTorch;  // below the dispatcher, it is only its memory
  }

  Invocation invocation(arguments, context);
  invocation.borrow_arrays();
  if (context.stage != Stage::kRun) {
    invocation.sketch_results();
  } else {
    invocation.make_results(operator_name, given, [&] {
      invocation.sketch_results();
      context.stage = Stage::kDescribe;
      operation();
      context.stage = Stage::kRun;
    });
  }
  CallInfo info;
  {
    const nb::gil_scoped_release others_may_run;
    info = operation();
  }
  invocation.report_writes();
  return info;
}

nb::tuple layout_of(nb::handle array) {
  Loans loans;
  const Tensor tensor = loans.view(array);
  nb::list shape;
  for (int axis = 0; axis < tensor.rank; ++axis) shape.append(tensor.shape[axis]);
  return nb::make_tuple(nb::tuple(shape), name_of(tensor.dtype));
}

}  // namespace attnkit::python
