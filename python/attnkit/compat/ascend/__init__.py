"""The calls of Ascend's ATB, torch_npu and vllm-ascend, on the same cache bytes."""
