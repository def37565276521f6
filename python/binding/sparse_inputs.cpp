#include "attnkit/sparse_inputs.h"

#include "arguments.h"

namespace attnkit::python {
namespace {

Compressor read_compressor(Arguments& a) {
  const nb::handle value = a.object("compressor");
  if (!value) a.fail("compressor", "is required");
  Arguments given = a.fields("compressor", value, "Compressor");
  return {.position_bias = given.tensor("position_bias"),
          .gain = given.tensor("gain"),
          .cos = given.tensor("cos"),
          .sin = given.tensor("sin"),
          .epsilon = given.real("epsilon").value_or(Compressor{}.epsilon),
          .hadamard = given.flag("hadamard")};
}

const Operator kCompressKv("compress_kv", [](Arguments& a) {
  const Tensor values = a.tensor("values");
  const Tensor gates = a.tensor("gates");
  const Compressor compressor = read_compressor(a);
  const Tensor state = a.tensor("state");
  const KeyStream stream = a.key_stream("stream");
  const CompressOptions options{
      .cu_seqlens_q = a.tensor("cu_seqlens_q"), .q_lens = a.tensor("q_lens"), .state_slots = a.tensor("state_slots")};
  a.run([&](const Context& c) { return compress_kv(values, gates, compressor, state, stream, options, c); });
});

const Operator kIndexTopk("index_topk", [](Arguments& a) {
  const Tensor q = a.tensor("q");
  const Tensor weights = a.tensor("weights");
  const KeyStream keys = a.key_stream("keys");
  const Tensor out = a.tensor("out");
  const IndexOptions options{.cu_seqlens_q = a.tensor("cu_seqlens_q"),
                             .q_lens = a.tensor("q_lens"),
                             .scores = a.tensor("scores"),
                             .slots_in = a.key_stream("slots_in")};
  a.run([&](const Context& c) { return index_topk(q, weights, keys, out, options, c); });
});

}  // namespace
}  // namespace attnkit::python
