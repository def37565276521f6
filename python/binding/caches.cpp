#include "arguments.h"
#include "attnkit/cache_rows.h"
#include "attnkit/merge.h"

namespace attnkit::python {
namespace {

const Operator kWriteKv("write_kv", [](Arguments& a) {
  const Tensor k = a.tensor("k");
  const Tensor v = a.tensor("v");
  const Cache k_cache = a.cache("k_cache");
  const Cache v_cache = a.cache("v_cache");
  const Tensor slots = a.tensor("slots");
  a.run([&](const Context& c) { return write_kv(k, v, k_cache, v_cache, slots, c); });
});

const Operator kWriteMla("write_mla", [](Arguments& a) {
  const Tensor latent = a.tensor("latent");
  const Tensor rope = a.tensor("rope");
  const Cache cache = a.cache("cache");
  const Tensor slots = a.tensor("slots");
  a.run([&](const Context& c) { return write_mla(latent, rope, cache, slots, c); });
});

const Operator kReadCache("read_cache", [](Arguments& a) {
  const Cache cache = a.cache("cache");
  const Tensor slots = a.tensor("slots");
  const Tensor out = a.tensor("out");
  a.run([&](const Context& c) { return read_cache(cache, slots, out, c); });
});

const Operator kMergeAttention("merge_attention", [](Arguments& a) {
  const std::vector<Tensor> outs = a.tensors("outs");
  const std::vector<Tensor> lses = a.tensors("lses");
  const Tensor out = a.tensor("out");
  const Tensor lse = a.tensor("lse");
  a.run([&](const Context& c) { return merge_attention(outs, lses, out, lse, c); });
});

}  // namespace
}  // namespace attnkit::python
