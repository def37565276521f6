#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bench/bench.h"
#include "core/packed_formats.h"
#include "invocation.h"
#include "ops/signatures.h"
#include "torch_state.h"

#ifdef ATTNKIT_EMULATOR
#include "binding.h"
#endif

namespace attnkit::python {
namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  const auto raise = [](const char* type, auto&&... arguments) {
    const nb::object exception = nb::module_::import_("attnkit._types").attr(type);
    PyErr_SetObject(exception.ptr(), exception(std::forward<decltype(arguments)>(arguments)...).ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const ArgumentError& error) {
    raise("ArgumentError", error.operator_name(), error.argument(), *nb::cast(error.phrases()));
  } catch (const DeviceError& error) {
    raise("DeviceError", error.what());
  }
}

nb::list list_devices() {
  nb::list all;
  for (const DeviceInfo& info : devices()) {
    const std::string device =
        info.device.type == DeviceType::kCpu ? "cpu" : "cuda:" + std::to_string(info.device.index);
    all.append(nb::make_tuple(device, info.name, info.kernel_sets));
  }
  return all;
}

// Adds operator(arguments, stage, from_torch), which returns False if torch must see the call. Otherwise it returns
// True, or the CallInfo's fields if it only describes.
template <class... Types>
void bind(const Signature<Types...>& signature, nb::module_& operators, const nb::dict& tables) {
  using Values = std::tuple<std::remove_cvref_t<Types>...>;
  const auto fields_of = [&signature](const Values& values) {
    return std::apply([&](const auto&... each) { return signature.arguments(each...); }, values);
  };
  tables[signature.name] = describe_fields(fields_of({}));
  operators.def(signature.name, [&signature, fields_of](const nb::dict& given, int stage, bool from_torch) {
    Values values;
    auto& context = std::get<Context>(values);
    context.stage = static_cast<Stage>(stage);
    const auto info =
        invoke(signature.name, fields_of(values), context, given, from_torch ? Caller::kTorch : Caller::kUser,
               [&] { return std::apply(signature.function, values); });
    if (!info || context.stage != Stage::kDescribe) return nb::object(nb::bool_(info.has_value()));
    return nb::object(nb::make_tuple(info->kernel, info->workspace_bytes, info->plan_size, info->declined));
  });
}

}  // namespace

NB_MODULE(_native, module) {
  nb::register_exception_translator(translate);
  module.def("devices", list_devices);
  module.def("row_bytes", [](uint8_t format, int64_t channels) { return row_bytes(Format{format}, channels); });
  nb::list blocks;
  for (const PackedFormat& format : kPackedFormats) {
    blocks.append(nb::make_tuple(format.block_channels(), format.block_bytes()));
  }
  module.attr("format_blocks") = nb::tuple(blocks);
  module.def("layout_of", layout_of);
  module.def("torch_is_watching", torch_is_watching);
  bind_bench(module.def_submodule("bench"));
  nb::module_ operators = module.def_submodule("operators");
  const nb::dict tables;
  std::apply([&](const auto&... signature) { (bind(signature, operators, tables), ...); }, signatures::kAll);
  module.attr("tables") = tables;
#ifdef ATTNKIT_EMULATOR
  emulator::bind_controls(module);
#endif
}

}  // namespace attnkit::python
