"""The Open Inference Protocol (KServe's v2) with Triton's binary tensor extension, for inference."""
