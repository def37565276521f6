#include "attnkit/rope.h"

#include "arguments.h"

namespace attnkit::python {
namespace {

const Operator kRope("rope", [](Arguments& a) {
  const Tensor x = a.tensor("x");
  const Tensor cos = a.tensor("cos");
  const Tensor sin = a.tensor("sin");
  const Tensor out = a.tensor("out");
  const RopeOptions options{.positions = a.tensor("positions"),
                            .pairing = a.choice<Pairing>("pairing", "Pairing"),
                            .leading = a.flag("leading"),
                            .inverse = a.flag("inverse")};
  a.run([&](const Context& c) { return rope(x, cos, sin, out, options, c); });
});

const Operator kHadamard("hadamard", [](Arguments& a) {
  const Tensor x = a.tensor("x");
  const Tensor out = a.tensor("out");
  a.run([&](const Context& c) { return hadamard(x, out, c); });
});

}  // namespace
}  // namespace attnkit::python
