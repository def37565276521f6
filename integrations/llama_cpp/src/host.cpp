#include "host.h"

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "ggml-impl.h"
#include "session.h"

namespace attnkit::plugin::host {
namespace {

struct Wrapped {
  Wrapped(const ggml_backend_i& stock, bool logs) : stock(stock), session(logs) {}
  ggml_backend_i stock;
  Session session;
};

// Never destroyed, as a program may free its back ends while it exits.
std::mutex mutex;
auto& wrapped = *new std::map<ggml_backend_t, Wrapped>;

Wrapped* find(ggml_backend_t backend) {
  const std::lock_guard lock(mutex);
  const auto found = wrapped.find(backend);
  return found == wrapped.end() ? nullptr : &found->second;
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) {
  auto& [stock, session] = *find(backend);
  return session.compute(stock.graph_compute, backend, graph);
}

void release(ggml_backend_t backend) {
  const std::lock_guard lock(mutex);
  wrapped.extract(backend).mapped().stock.free(backend);
}

bool new_sessions_log;
ggml_backend_t (*stock_init)(ggml_backend_dev_t, const char*);
void* (*stock_find_function)(ggml_backend_reg_t, const char*);
void (*stock_use_reference)(ggml_backend_t, bool);

ggml_backend_t init(ggml_backend_dev_t device, const char* parameters) {
  ggml_backend_t backend = stock_init(device, parameters);
  try {
    if (backend) wrap(backend, new_sessions_log);
  } catch (const std::bad_alloc&) {  // it then runs as stock
  }
  return backend;
}

// ggml's own tests compare a back end with one that they have asked for the reference kernels.
constexpr const char* kUseReference = "ggml_backend_cpu_set_use_ref";

void use_reference(ggml_backend_t backend, bool wanted) {
  if (Wrapped* own = find(backend)) own->session.stand_aside(wanted);
  stock_use_reference(backend, wanted);
}

void* find_function(ggml_backend_reg_t registry, const char* name) {
  if (stock_use_reference && strcmp(name, kUseReference) == 0) return reinterpret_cast<void*>(use_reference);
  return stock_find_function(registry, name);
}

// The hooks are tried on copies, where one that is in the wrong place is never called.
bool hooks_work(ggml_backend_dev_t cpu, ggml_cgraph* empty) {
  const ggml_backend_ptr backend(ggml_backend_dev_init(cpu, nullptr));
  if (!backend || backend->device != cpu || cpu->reg != ggml_backend_dev_backend_reg(cpu)) return false;
  static ggml_backend copy;
  copy = *backend;
  copy.iface.graph_compute = [](ggml_backend_t, ggml_cgraph*) { return GGML_STATUS_ABORTED; };
  ggml_backend_device device = *cpu;
  device.iface.init_backend = [](ggml_backend_dev_t, const char*) { return &copy; };
  ggml_backend_reg registry = *cpu->reg;
  registry.iface.get_proc_address = [](ggml_backend_reg_t, const char*) -> void* { return &copy; };
  return ggml_backend_graph_compute_async(&copy, empty) == GGML_STATUS_ABORTED &&
         ggml_backend_dev_init(&device, nullptr) == &copy && ggml_backend_reg_get_proc_address(&registry, "") == &copy;
}

}  // namespace

const char* mismatch() {
  if (ggml_backend_reg_count() == 0) return "it has no back end yet";
  if (ggml_backend_reg_get(0)->api_version != GGML_BACKEND_API_VERSION) return "its back end interface differs";
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (!cpu) return "it has no CPU back end";

  alignas(GGML_MEM_ALIGN) char memory[1 << 14];
  const ggml_context_ptr context(ggml_init({sizeof memory, memory, true}));
  ggml_tensor* leaf = ggml_new_tensor_2d(context.get(), GGML_TYPE_F16, 32, 3);
  ggml_tensor* view = ggml_view_1d(context.get(), leaf, 8, 16);
  if (ggml_get_name(view) != view->name || view->src[0] != leaf || view->view_src != leaf || view->view_offs != 16 ||
      leaf->type != GGML_TYPE_F16 || leaf->ne[1] != 3 || leaf->nb[1] != 64) {
    return "its tensors differ";
  }
  ggml_tensor* node = ggml_flash_attn_ext(context.get(), leaf, leaf, leaf, nullptr, 1, 0, 0);
  const auto is_named = [](ggml_op op, const char* name) { return strcmp(ggml_op_name(op), name) == 0; };
  if (node->op != GGML_OP_FLASH_ATTN_EXT || view->op != GGML_OP_VIEW || !is_named(GGML_OP_RESHAPE, "RESHAPE") ||
      !is_named(GGML_OP_PERMUTE, "PERMUTE") || !is_named(GGML_OP_TRANSPOSE, "TRANSPOSE") ||
      !is_named(GGML_OP_TOP_K, "TOP_K") || !is_named(GGML_OP_CONCAT, "CONCAT")) {
    return "its operators are numbered differently";
  }

  ggml_cgraph* graph = ggml_new_graph_custom(context.get(), 8, false);
  if (!hooks_work(cpu, graph)) return "its back ends differ";
  ggml_build_forward_expand(graph, node);
  const auto within = [&](const void* array) { return array > memory && array < memory + sizeof memory / 2; };
  const ggml_hash_set& set = graph->visited_hash_set;
  const bool readable = within(graph->use_counts) && within(set.used) && within(set.keys) && set.size < 100;
  if (!readable || use_count(graph, leaf) != 3 || node->flags != GGML_TENSOR_FLAG_COMPUTE) return "its graphs differ";
  return nullptr;
}

Session& wrap(ggml_backend_t backend, bool logs) {
  const std::lock_guard lock(mutex);
  Wrapped& own = wrapped.try_emplace(backend, backend->iface, logs).first->second;
  backend->iface.graph_compute = compute;
  backend->iface.free = release;
  return own.session;
}

void wrap_cpu_device(bool logs) {
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  new_sessions_log = logs;
  stock_use_reference =
      reinterpret_cast<decltype(stock_use_reference)>(ggml_backend_reg_get_proc_address(cpu->reg, kUseReference));
  stock_find_function = std::exchange(cpu->reg->iface.get_proc_address, find_function);
  stock_init = std::exchange(cpu->iface.init_backend, init);
}

ggml_backend_reg_t registry() {
  static ggml_backend_reg own{.api_version = GGML_BACKEND_API_VERSION,
                              .iface = {.get_name = [](ggml_backend_reg_t) { return "attnkit"; },
                                        .get_device_count = [](ggml_backend_reg_t) -> size_t { return 0; }}};
  return &own;
}

int use_count(const ggml_cgraph* graph, const ggml_tensor* tensor) {
  const ggml_hash_set& set = graph->visited_hash_set;
  const size_t place = set.size == 0 ? GGML_HASHSET_FULL : ggml_hash_find(&set, tensor);
  return place != GGML_HASHSET_FULL && ggml_bitset_get(set.used, place) ? graph->use_counts[place] : 0;
}

}  // namespace attnkit::plugin::host
