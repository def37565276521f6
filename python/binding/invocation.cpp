#include "invocation.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <unordered_map>

#include "torch_state.h"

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

std::optional<Tensor> view_quickly(nb::handle array) {
  const ExchangeApi* api = type_of(array).api;
  return api ? view_directly(*api, array) : std::nullopt;
}

// The shape of a Result that is to have the type of its float tensor, or else an empty tuple.
nb::tuple shape_without_python(nb::handle result, nb::handle like) {
  static const nb::handle dtype_name = interned("dtype"), size_name = interned("size");
  const std::optional<Tensor> rows = view_quickly(like);
  if (!rows || rows->rank == 0 || rows->dtype == DType::kInt8 || !result.attr(dtype_name).is_none()) return {};
  const nb::object size = result.attr(size_name);
  if (PyTuple_CheckExact(size.ptr())) return nb::borrow<nb::tuple>(size);
  const bool is_number = PyLong_CheckExact(size.ptr());
  const std::optional<Tensor> values = is_number || size.is_none() ? rows : view_quickly(size);
  if (!values || values->rank == 0) return {};
  auto shape = nb::steal<nb::tuple>(PyTuple_New(rows->rank));
  for (int axis = 0; axis < rows->rank; ++axis) {
    nb::object extent = axis + 1 < rows->rank ? nb::int_(rows->shape[axis])
                        : is_number           ? size
                                              : nb::int_(values->size(-1));
    PyTuple_SET_ITEM(shape.ptr(), axis, extent.release().ptr());
  }
  return shape;
}

// A Result's `like` and layout().
struct Result {
  explicit Result(nb::handle result) {
    static const nb::handle like_name = interned("like"), layout_name = interned("layout");
    like = result.attr(like_name);
    shape = shape_without_python(result, like);
    if (!shape.empty()) return;
    const nb::object layout = result.attr(layout_name)();
    shape = nb::cast<nb::tuple>(layout[0]);
    dtype = layout[1];
  }

  double elements() const {
    double product = 1;
    for (const nb::handle extent : shape) product *= static_cast<double>(nb::cast<int64_t>(extent));
    return product;
  }

  nb::object allocate(const char* operator_name) const {
    static const nb::handle empty = helper("empty"), new_empty = interned("new_empty");
    if (type_of(like).kind != Kind::kTorch || !dtype.is_none() || shape.empty())
      return empty(operator_name, like, shape, dtype);
    // torch parses extents in half the time if each is an argument.
    PyObject* array = PyObject_Call(nb::object(like.attr(new_empty)).ptr(), shape.ptr(), nullptr);
    if (!array) throw nb::python_error();
    return nb::steal(array);
  }

  nb::object like, dtype = nb::none();
  nb::tuple shape;
};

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
    std::optional<bool> gradients;
    for_each(Kind::kTorch, [&](const ArraySlot& slot) {
      if (!gradients) gradients = records_gradients();
      // Only floats have such state, and asking for it costs as much as the view.
      const std::optional<Tensor> view = view_quickly(slot.array);
      if (!view || view->dtype >= DType::kFloat8E4M3) check_torch_state(slot.array, *gradients);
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
      const nb::object array = result.allocate(operator_name);
      given[slot.name.path[0]] = array;
      *slot.tensor = loans_.view(array, true, context_.stream);
      slot.kind = Kind::kOther;
    });
  }

  void report_writes() {
    nb::object written;
    for_each(Kind::kTorch, [&](const ArraySlot& slot) {
      if (!slot.tensor || !writes(slot.traits, *slot.tensor, context_.stage)) return;
      if (!written) written = nb::list();
      nb::borrow<nb::list>(written).append(slot.array);
    });
    if (written) python::report_writes(nb::borrow<nb::list>(written));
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
  if (caller == Caller::kUser && torch_is_watching()) return std::nullopt;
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
