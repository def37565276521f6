"""Times eager calls that do next to no work, beside `scaled_dot_product_attention` on the same tensors."""

import argparse
import statistics
import timeit

import torch
from torch.nn.functional import scaled_dot_product_attention

import attnkit


@torch.inference_mode()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=2000, help="in each round")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args(argv)

    int8_k, int8_v = (attnkit.Cache(torch.randint(-99, 99, (1, 8, 2, 64), dtype=torch.int8), scale=0.02) for _ in "kv")
    q, k, v = torch.randn(1, 1, 2, 64), 0.02 * int8_k.data, 0.02 * int8_v.data
    page_table, kv_lens = torch.tensor([[0]]), torch.tensor([8])
    arrays = [tensor.numpy() for tensor in (q, k, v, page_table, kv_lens)]
    torch_q, torch_k, torch_v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    calls = {
        "scaled_dot_product_attention": lambda: scaled_dot_product_attention(torch_q, torch_k, torch_v),
        "attnkit.attention": lambda: attnkit.attention(q, k, v),
        "attnkit.paged_attention": lambda: attnkit.paged_attention(q, k, v, page_table, kv_lens),
        "  with int8 caches": lambda: attnkit.paged_attention(q, int8_k, int8_v, page_table, kv_lens),
        "  from NumPy": lambda: attnkit.paged_attention(*arrays),
    }
    theirs, *ours = (call() for call in calls.values())
    for out in ours:
        torch.testing.assert_close(torch.as_tensor(out), theirs.transpose(1, 2))

    rounds = [[timeit.timeit(call, number=args.calls) for call in calls.values()] for _ in range(args.rounds)]
    medians = [statistics.median(seconds) / args.calls for seconds in zip(*rounds, strict=True)]
    for name, seconds in zip(calls, medians, strict=True):
        print(f"{name:30}{1e6 * seconds:7.1f} us{seconds / medians[0]:7.2f} times torch's")


if __name__ == "__main__":
    main()
