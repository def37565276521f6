// One call of one operator, made from arbitrary bytes. It must be refused with nothing written, or match the reference.
#pragma once

#include <attnkit/context.h>

#include "draw.h"

namespace attnkit::fuzz {

class Trial : public Draw {
 public:
  using Call = std::function<CallInfo(const Context&)>;

  Trial(std::span<const uint8_t> bytes, Executor& executor, Mistakes mistakes = Mistakes::kSome);

  // `reference` says what each output must hold. `plan` is the option that the call reads its plan from, if it has one.
  void check(const Call& call, const std::function<void()>& reference, Tensor* plan = nullptr);

  bool accepted() const { return accepted_; }
  const Context& context() const { return context_; }

 private:
  std::optional<CallInfo> attempt(const Call& call, Stage stage);
  void make_plan(const Call& call, const CallInfo& info, Tensor& plan);
  void supply_memory(const CallInfo& info);

  Context context_;
  bool accepted_ = false;
};

struct Operator {
  const char* name;
  void (*fuzz)(Trial&);
};

std::span<const Operator> operators();

// Runs a call's tasks one after another, last first, so that a fault can be repeated.
class SerialExecutor : public Executor {
 public:
  int threads() const override { return 5; }
  void run(int workers, const std::function<void(int)>& task) override {
    while (workers > 0) task(--workers);
  }
};

void fuzz_paged_attention(Trial& trial);
void fuzz_attention(Trial& trial);
void fuzz_mla_attention(Trial& trial);
void fuzz_sparse_mla_attention(Trial& trial);
void fuzz_merge_attention(Trial& trial);
void fuzz_write_kv(Trial& trial);
void fuzz_write_mla(Trial& trial);
void fuzz_read_cache(Trial& trial);
void fuzz_rope(Trial& trial);
void fuzz_hadamard(Trial& trial);
void fuzz_compress_kv(Trial& trial);
void fuzz_index_topk(Trial& trial);
void fuzz_pack_projection(Trial& trial);
void fuzz_mla_preprocess(Trial& trial);
void fuzz_mla_project_values(Trial& trial);
void fuzz_mla_expand(Trial& trial);
void fuzz_unpad(Trial& trial);
void fuzz_repad(Trial& trial);
void fuzz_last_tokens(Trial& trial);
void fuzz_la_preprocess(Trial& trial);

}  // namespace attnkit::fuzz
